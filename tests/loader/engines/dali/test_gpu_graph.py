"""The GPU pipeline, operator by operator. Tracing it needs no GPU."""

from dataclasses import replace

import numpy as np
import pytest
from nvidia.dali import backend

import feedline_loader.ops  # noqa: F401 (registers the function of every op)
from feedline import presets
from feedline_loader.engines.dali import graph
from feedline_loader.engines.dali.engine import DaliEngine
from feedline_loader.engines.dali.graph import define_graph, graph_inputs
from feedline_loader.engines.dali.packing import pack_inputs, unpack_nodes
from feedline_loader.engines.dali.pipelines import DeviceConfig, define_pipeline
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import FieldPlan
from feedline_loader.planning.steps import ImageJob, OutputFormat, Resample, View

GPU = DeviceConfig(threads=4, gpu=0, hw_decoder_load=0.8)


def trace(recipe, config=GPU):
    program = FieldPlan(recipe.fields[0])
    draws = Draws(0, np.zeros(2, np.int64), np.arange(2))
    sizes = np.array([[300, 400], [500, 375]])
    view = program.plan(sizes, draws).view()
    job = ImageJob([b"a", b"b"], program.decode_op, {"image": view}, sizes)
    inputs = graph_inputs(job)
    pipeline = define_pipeline(
        lambda nodes: define_graph(job, unpack_nodes(nodes, inputs), config),
        pack_inputs(inputs),
        config,
    )
    pipeline._build_graph()
    operators = [op for op in pipeline._ops if "ExternalSource" not in op._op.schema.Name()]
    return pipeline, operators


def names_and_devices(operators):
    return [(op._op.schema.Name(), op._op.device) for op in operators]


@pytest.mark.parametrize("preset", [presets.imagenet_train, presets.imagenet_eval])
def test_all_pixel_work_runs_on_the_gpu_and_stays_there(preset):
    pipeline, operators = trace(preset("x", batch_size=2))
    assert names_and_devices(operators) == [
        ("decoders__ImageSlice", "mixed"),
        ("Resize", "gpu"),
        ("CropMirrorNormalize", "gpu"),  # Subtracts the mean.
        ("CropMirrorNormalize", "gpu"),  # Scales.
    ]
    assert [output.device for output in pipeline._graph_outputs] == ["gpu"]
    assert (pipeline.device_id, pipeline.exec_dynamic) == (0, True)


def test_without_the_optimizations_whole_images_are_decoded_and_dali_copies_them_out():
    config = replace(GPU, decodes_crops=False, registers_slots=False)
    pipeline, operators = trace(presets.imagenet_train("x", batch_size=2), config)
    assert names_and_devices(operators)[:2] == [("decoders__Image", "mixed"), ("Slice", "gpu")]
    assert [output.device for output in pipeline._graph_outputs] == ["cpu"]


def test_the_operators_get_the_recipes_arguments():
    recipe = presets.imagenet_train("x", batch_size=2, dtype="float16", layout="HWC", exif=False)
    decoder, resize, output_format = (op._op._init_args for op in trace(recipe)[1])
    assert decoder["hw_decoder_load"] == 0.8
    assert decoder["jpeg_fancy_upsampling"]
    assert not decoder["adjust_orientation"]
    assert (resize["interp_type"].name, resize["antialias"]) == ("INTERP_LINEAR", True)
    assert output_format["mean"] == pytest.approx([123.675, 116.28, 103.53])
    assert output_format["std"] == pytest.approx([58.395, 57.12, 57.375])
    assert (output_format["dtype"].name, output_format["output_layout"]) == ("FLOAT16", "HWC")


@pytest.mark.parametrize("planar", [True, False])
def test_normalizing_in_two_calls_gives_the_levels_of_one_call_on_the_cpu(planar, monkeypatch):
    size = np.array([[1, 256]])
    output_format = OutputFormat((0.017, 0.0175, 0.0174), (-2.1, -2.03, -1.8), "float32", planar)
    view = View((Resample.whole(size),), output_format, size)
    engine, apply = DaliEngine(DeviceConfig(1)), graph._apply_output_format
    one_call = engine.measure_normalization(view)
    monkeypatch.setattr(graph, "_apply_output_format", lambda *given: apply(*given[:2], True))
    two_calls = engine.measure_normalization(view)
    assert two_calls.table == one_call.table
    assert two_calls.formula is not None


@pytest.mark.parametrize(("dtype", "extra"), [("uint8", 0), ("float16", 0), ("float32", 1)])
def test_the_cpu_graph_that_the_tests_run_has_the_same_operators(dtype, extra):
    recipe = presets.imagenet_train("x", batch_size=2, dtype=dtype)
    on_gpu, on_cpu = (
        names_and_devices(trace(recipe, config)[1]) for config in (GPU, DeviceConfig(1))
    )
    assert [(name, "cpu") for name, _ in on_gpu] == on_cpu + extra * [
        ("CropMirrorNormalize", "cpu")
    ]


@pytest.mark.parametrize(
    "recipe",
    [
        presets.imagenet_train("x", batch_size=2, augment="trivialaugment"),
        presets.simclr("x", batch_size=2),
        presets.cifar_train("x", batch_size=2),
    ],
)
def test_augmentations_use_only_operators_that_dali_has_for_the_gpu(recipe):
    on_gpu = {name for name, device in names_and_devices(trace(recipe)[1]) if device == "gpu"}
    assert "CropMirrorNormalize" in on_gpu
    assert on_gpu <= set(backend.RegisteredGPUOps())
