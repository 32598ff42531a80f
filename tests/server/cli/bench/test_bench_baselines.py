"""The baseline loaders produce the same batches as Feedline."""

import importlib.util
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from nvidia.dali import Pipeline, fn
from PIL import Image

from feedline import FeedlineError, presets
from feedline_loader.sources.tfrecord.example import encode_example
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_server.cli.bench.baselines import dali
from feedline_server.cli.bench.workload import workload_for
from support.fake_gpu import install_fake_gpu

# Runs in its own process, as a baseline does in a benchmark.
CHECK = """
import sys
from contextlib import closing
from pathlib import Path
import numpy as np
from feedline import presets
from feedline_server.cli.bench.baselines import find_baseline
from feedline_server.cli.bench.workload import workload_for

name, folder, *sources = sys.argv[1:]
colour = np.array([200, 100, 30])
normalized = (colour / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
cases = [
    (presets.imagenet_train, "float32", normalized, 0.06),
    (presets.imagenet_eval, "uint8", colour, 3),
]
for source in sources:
    for preset, dtype, expected, tolerance in cases:
        recipe = preset(Path(folder, source), batch_size=4, size=32, dtype=dtype)
        with closing(find_baseline(name)(workload_for(recipe, Path(folder)))) as loader:
            for _ in range(3):
                batch = loader.next_batch()
            images = np.array(batch.as_tensor() if name == "dali" else batch)
        if name != "tf.data":
            images = images.transpose(0, 2, 3, 1)
        assert (images.shape, images.dtype) == ((4, 32, 32, 3), dtype), (source, images.shape)
        assert np.abs(images - expected).max() <= tolerance, (source, dtype)
        print("checked")
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("baselines")
    lines, records = [], []
    for number in range(6):
        path = root / "photos" / "ab"[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((60, 80, 3), (200, 100, 30), np.uint8)).save(path, quality=95)
        lines.append(f"{path.relative_to(root)},{number % 2}\n")
        records.append(frame_record(encode_example({"image": path.read_bytes(), "label": [1]})))
    (root / "list.csv").write_text("".join(lines))
    (root / "data.tfrecord").write_bytes(b"".join(records))
    return root


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package"),
    [("dali", "nvidia"), ("torch", "torch"), ("tf.data", "tensorflow"), ("mindspore", "mindspore")],
)
def test_a_baseline_gives_the_same_pixels_from_each_kind_of_source(name, package, data):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    sources = ["photos", "list.csv"] + ["data.tfrecord"] * (name != "torch")
    command = [sys.executable, "-c", CHECK, name, data, *sources]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("checked") == 2 * len(sources)


@pytest.mark.parametrize(("source", "load"), [("photos", 0.12), ("data.tfrecord", None)])
def test_dali_on_a_gpu_gets_the_servers_decoder_load_and_size_hints(
    data, tmp_path, monkeypatch, source, load
):
    install_fake_gpu(monkeypatch)
    monkeypatch.setattr(dali, "Pipeline", lambda *a, **k: Pipeline(*a, **k | {"device_id": None}))
    server = {"samples": 6, "engine": "dali-gpu:0", "threads": 1, "hw_decoder_load": load}
    workload = workload_for(presets.imagenet_eval(data / source, batch_size=4), tmp_path)
    with patch.object(fn.decoders, "image", wraps=fn.decoders.image) as decoder:
        assert len(dali.Baseline(workload.match_server(server)).next_batch()) == 4
    options = decoder.call_args.kwargs
    assert (options["device"], options["hw_decoder_load"]) == ("mixed", load)
    assert (options["preallocate_height_hint"], options["preallocate_width_hint"]) == (60, 80)


def test_a_recipe_that_baselines_cannot_reproduce_is_refused(data):
    recipe = presets.imagenet_train(data / "photos", batch_size=4, interpolation="bicubic")
    with pytest.raises(FeedlineError, match="Leave --compare out"):
        workload_for(recipe, data)
