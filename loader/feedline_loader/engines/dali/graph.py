"""A job's steps as a DALI graph.

The graph for a GPU differs only in its decoder, its packed inputs, and where its outputs are.
The input `name` of a step is called "<view index>.<step index>.<name>" in the graph.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from feedline_loader.engines.dali.decoding import decoder_inputs, decoder_node
from feedline_loader.engines.dali.packing import pack_inputs, unpack_nodes
from feedline_loader.engines.dali.pipelines import (
    DefineGraph,
    DeviceConfig,
    Inputs,
    Nodes,
    PipelinePool,
)
from feedline_loader.planning.steps import (
    Array,
    Branch,
    GraphStep,
    ImageJob,
    Output,
    OutputFormat,
    Resample,
    Step,
)

# DALI's interpolation type, and whether to antialias.
_FILTERS = {
    "bilinear": (types.INTERP_LINEAR, True),
    "bicubic": (types.INTERP_CUBIC, True),
    "nearest": (types.INTERP_NN, False),
    "bilinear_opencv": (types.INTERP_LINEAR, False),
    "bilinear_tf1": (types.INTERP_LINEAR, False),
}
_DTYPES = {"uint8": types.UINT8, "float16": types.FLOAT16, "float32": types.FLOAT}


def run_graph(
    pool: PipelinePool, job: ImageJob, outputs: dict[str, Output], key: Hashable = None
) -> None:
    """Run a job and copy each view's images into its output."""
    for name, images in zip(job.views, graph_results(pool, job, key), strict=True):
        _copy_images(images, outputs[name])


def graph_results(pool: PipelinePool, job: ImageJob, key: Hashable) -> list[Output]:
    """Run a job, with one output per view. Jobs with the same `key` must have the same steps."""
    return pool.run(*_graph_call(job, pool.config, key))


def graph_results_on_gpu(pool: PipelinePool, job: ImageJob) -> Sequence[Any]:
    """Run a job, with one DALI batch per view. The pool's config must keep them on the GPU."""
    return pool.run_on_device(*_graph_call(job, pool.config, None))


def _graph_call(
    job: ImageJob, config: DeviceConfig, key: Hashable
) -> tuple[DefineGraph, Inputs, Hashable]:
    inputs = graph_inputs(job)
    packed = inputs if config.gpu is None else pack_inputs(inputs)
    # A pipeline has one fixed output format, and a field's format differs when it is requested
    # compact (as uint8), so the formats are part of the key.
    key = (key, *(view.output_format for view in job.views.values()), *packed)
    return lambda nodes: define_graph(job, unpack_nodes(nodes, inputs), config), packed, key


def graph_inputs(job: ImageJob) -> Inputs:
    inputs: dict[str, Array | list[Array]] = {}
    if job.decode is None:
        inputs["pixels"] = list(map(np.ascontiguousarray, job.images))
    else:
        window = job.window_to_decode()
        inputs.update(decoder_inputs(job.images, window))
    for view_index, view in enumerate(job.views.values()):
        for index, step in enumerate(view.steps):
            needs_crop = True
            if index == 0 and job.decode is not None:
                step = view.first_resample.relative_to(window[:, :2])
                # With a single view, the decoder has usually done the view's crop already.
                needs_crop = len(job.views) > 1 or not np.array_equal(window, job.window())
            for name, value in _step_inputs(step, needs_crop).items():
                inputs[f"{view_index}.{index}.{name}"] = np.ascontiguousarray(value)
    return inputs


def define_graph(job: ImageJob, nodes: Nodes, config: DeviceConfig) -> list[Any]:
    if job.decode is not None:
        decoded = decoder_node(nodes, job.decode, config)
    else:
        decoded = nodes["pixels"] if config.gpu is None else nodes["pixels"].gpu()
    outputs = []
    for index, view in enumerate(job.views.values()):
        images = _apply_steps(decoded, view.steps, _nodes_at(index, nodes), to_uint8=False)
        images = _apply_output_format(images, view.output_format, config.gpu is not None)
        outputs.append(images if config.keeps_output_on_gpu else images.cpu())
    return outputs


def split_batch(node: Any, predicate: Any) -> Any:
    """Split a batch, without copying, into the samples where `predicate` holds and the rest.

    This function and `merge_batches` use the private operators that implement DALI's `if`.
    """
    return fn._conditional.split(node, predicate=predicate)


def merge_batches(if_true: Any, if_false: Any, predicate: Any) -> Any:
    """Undo `split_batch`, restoring the order of the samples."""
    return fn._conditional.merge(if_true, if_false, predicate=predicate)


def _copy_images(images: Output, output: Output) -> None:
    if isinstance(images, np.ndarray) and isinstance(output, np.ndarray):
        np.copyto(output, images)
    else:
        for target, image in zip(output, images, strict=True):
            np.copyto(target, image)


def _nodes_at(index: int, nodes: Nodes) -> Nodes:
    """The nodes of the view or step at `index`, with that index removed from their names."""
    prefix = f"{index}."
    return {k.removeprefix(prefix): node for k, node in nodes.items() if k.startswith(prefix)}


def _apply_steps(images: Any, steps: Sequence[Step], nodes: Nodes, to_uint8: bool) -> Any:
    is_float = False
    for index, step in enumerate(steps):
        step_nodes = _nodes_at(index, nodes)
        if isinstance(step, Resample):
            images = _apply_resample(images, step, step_nodes)
            is_float |= step.gives_floats
            continue
        if is_float:
            images, is_float = fn.cast(images, dtype=types.UINT8), False
        if isinstance(step, Branch):
            images = _apply_branch(images, step, step_nodes)
        else:
            images = step.build(images, **step_nodes)
    return fn.cast(images, dtype=types.UINT8) if is_float and to_uint8 else images


def _apply_branch(images: Any, step: Branch, nodes: Nodes) -> Any:
    predicate = nodes.pop("chosen")
    chosen, others = split_batch(images, predicate)
    chosen_nodes = {name: split_batch(node, predicate)[0] for name, node in nodes.items()}
    chosen = _apply_steps(chosen, step.steps, chosen_nodes, to_uint8=True)
    return merge_batches(chosen, others, predicate)


def _step_inputs(step: Step, needs_crop: bool = True) -> dict[str, Array]:
    if isinstance(step, Resample):
        return _resample_inputs(step, needs_crop)
    if isinstance(step, GraphStep):
        return step.inputs
    return {"chosen": step.chosen} | {
        f"{index}.{name}": value
        for index, inner in enumerate(step.steps)
        for name, value in _step_inputs(inner).items()
    }


def _resample_inputs(step: Resample, needs_crop: bool) -> dict[str, Array]:
    origin = step.window[:, :2]
    inputs: dict[str, Array] = {}
    if needs_crop:
        inputs["start"] = origin.astype(np.int32)
        inputs["shape"] = (step.window[:, 2:] - origin).astype(np.int32)
    if step.filter is None:
        if step.flips is not None:
            inputs["vertical"], inputs["horizontal"] = step.flips.T.astype(np.int32)
        return inputs
    start, end = step.box[:, :2] - origin, step.box[:, 2:] - origin
    if step.filter == "bilinear_tf1":
        # TensorFlow 1 lines up the corners of the first pixels, not their centres.
        shift = 0.5 - 0.5 * step.scale()
        start, end = start + shift, end + shift
    if step.flips is not None:
        # DALI flips a region whose start and end are swapped, at no extra cost.
        start, end = np.where(step.flips, end, start), np.where(step.flips, start, end)
    region = {"size": step.size, "roi_start": start, "roi_end": end}
    return inputs | {name: value.astype(np.float32) for name, value in region.items()}


def _apply_resample(images: Any, step: Resample, nodes: Nodes) -> Any:
    """Each key of `nodes` is the name of the DALI operator argument that receives the node."""
    if "start" in nodes:
        images = fn.slice(images, start=nodes.pop("start"), shape=nodes.pop("shape"), axes=[0, 1])
    if step.filter is None:
        return images if step.flips is None else fn.flip(images, **nodes)
    interp_type, antialias = _FILTERS[step.filter]
    dtype = types.FLOAT if step.gives_floats else None
    return fn.resize(images, **nodes, interp_type=interp_type, antialias=antialias, dtype=dtype)


def _apply_output_format(images: Any, output_format: OutputFormat, on_gpu: bool) -> Any:
    scales, shifts = output_format.scale, output_format.shift
    mean = [-shift / scale for shift, scale in zip(shifts, scales, strict=True)]
    std = [1 / scale for scale in scales]
    layout = "CHW" if output_format.planar else "HWC"
    result = {"dtype": _DTYPES[output_format.dtype], "output_layout": layout}
    if on_gpu and output_format.dtype == "float32" and any(mean):
        # The GPU's kernel fuses subtracting and scaling into one rounding, which clients could
        # reproduce only with a table. Two calls round as the CPU does: see `Finishing.formula`.
        centred = fn.crop_mirror_normalize(images, mean=mean, **result)
        return fn.crop_mirror_normalize(centred, std=std, **result)
    return fn.crop_mirror_normalize(images, mean=mean, std=std, **result)
