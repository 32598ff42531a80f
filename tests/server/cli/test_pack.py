import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from feedline import Field, Loader, Recipe, SourceError, ops, presets
from feedline.sources import TFRecord
from support.images import write_class_folders
from support.servers import FEEDLINE, eventually

READ_WITH_TENSORFLOW = """
import json, sys, tensorflow as tf
kinds = {"image/encoded": tf.string, "image/filename": tf.string, "image/class/label": tf.int64,
         "image/height": tf.int64}
for record in tf.data.TFRecordDataset(sys.argv[1:]):
    found = tf.io.parse_single_example(
        record, {key: tf.io.FixedLenFeature([], kind) for key, kind in kinds.items()})
    image, name, label, height = (found[key].numpy() for key in kinds)
    assert tf.io.decode_image(image).shape[0] == height
    print(json.dumps([name.decode(), int(label), image.hex()]))
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_tensorflow_reads_the_original_bytes(feedline, photos, tmp_path):
    shards = feedline("pack", photos, tmp_path, "--shard-size", "40KB", "--json")["shards"]
    assert len(shards) > 2
    output = subprocess.check_output([sys.executable, "-c", READ_WITH_TENSORFLOW, *shards])
    assert list(map(json.loads, output.splitlines())) == [
        [str(path.relative_to(photos)), int(path.parent.name[-1]), path.read_bytes().hex()]
        for path in sorted(photos.glob("*/*"))
    ]


def test_a_packed_set_keeps_its_batches_and_classes_through_a_repack(
    feedline, photos, server, tmp_path
):
    feedline("pack", photos, tmp_path / "once", "--shard-size", "40KB")
    feedline("pack", tmp_path / "once", tmp_path / "twice")
    seen = []
    for source in (photos, tmp_path / "once/data-*", tmp_path / "twice"):
        with Loader(presets.imagenet_train(source, batch_size=24, size=8), server) as loader:
            (batch,) = loader
            values = batch["image"].tobytes(), batch["label"].tolist()
            seen.append((loader.classes, loader.num_classes, values))
    assert seen[0] == seen[1] == seen[2]


def test_class_names_that_would_change_the_labels_are_refused(feedline, photos, server, tmp_path):
    def classes(**options):
        recipe = presets.imagenet_eval(TFRecord(tmp_path, **options), batch_size=1)
        with Loader(recipe, server) as loader:
            return loader.classes

    feedline("pack", photos, tmp_path)
    assert classes(classes=["x", "y", "z"]) == ["x", "y", "z"]
    with pytest.raises(SourceError, match="not numbered as"):
        classes(classes=["class1", "class0", "class2"])
    feedline(
        "pack", photos, tmp_path, "--name=val", "--beside", "--set=classes=class2,class1,class0"
    )
    with pytest.raises(SourceError, match="not numbered as"):
        classes()
    (tmp_path / "val.feedline.json").write_text('{"version": 2, "classes": 5}')
    with pytest.raises(SourceError, match="format version 2"):
        classes()


def test_existing_shards_are_replaced_or_joined_only_with_a_flag(feedline, photos, tmp_path):
    feedline("pack", photos, tmp_path, "--shard-size", "40KB")
    before = contents(tmp_path)
    assert "--overwrite" in feedline("pack", photos, tmp_path, status=2)
    assert "--beside" in feedline("pack", photos, tmp_path, "--name=val", "--overwrite", status=2)
    assert "own source" in feedline("pack", tmp_path, tmp_path, "--overwrite", status=2)
    assert contents(tmp_path) == before
    feedline("pack", photos, tmp_path, "--overwrite", "--shuffle", 1)
    assert sorted(contents(tmp_path)) == ["data-00000-of-00001.tfrecord", "data.feedline.json"]
    shard = contents(tmp_path)["data-00000-of-00001.tfrecord"]
    offsets = [shard.index(path.read_bytes()) for path in sorted(photos.glob("*/*"))]
    assert offsets != sorted(offsets)


def test_a_bad_sample_leaves_the_folder_as_it_was_unless_skipped(feedline, tmp_path):
    paths = write_class_folders(tmp_path / "in", count=40)
    command = ("pack", tmp_path / "in", tmp_path / "out", "--shard-size=20KB", "--overwrite")
    feedline(*command)
    before = contents(tmp_path / "out")
    paths[-1].write_bytes(b"")
    assert "0039.jpg" in feedline(*command, status=2)
    assert contents(tmp_path / "out") == before
    report = feedline(*command, "--skip-bad", "--json")
    assert (report["samples"], report["skipped"][0]["id"]) == (39, 39)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_shard(feedline, photos, tmp_path, signal_number):
    (tmp_path / "list.txt").write_text(f"{photos}/class0/0000.jpg 0\n" * 100_000)
    out = tmp_path / "out"
    command = [*FEEDLINE, "pack", tmp_path / "list.txt", out, "--shard-size=1MB"]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        eventually(lambda: len(list(out.glob(".*"))) > 1)
        process.send_signal(signal.SIGSTOP)
        try:
            assert "Another pack" in feedline("pack", photos, out, status=2)
        finally:
            process.send_signal(signal_number)
            process.send_signal(signal.SIGCONT)
    assert process.returncode != 0
    assert [
        name for name in contents(out) if signal_number == signal.SIGINT or name[0] != "."
    ] == []
    feedline("pack", photos, out)
    assert len(contents(out)) == 2


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("uint8", (6, 7, 3), {}),
        ("bool", (6, 7), {}),
        ("float32", (6, 7, 3), {"value_range": (0, 300)}),
        ("uint16", (6, 7, 1), {"value_range": (0, 300)}),
        ("uint8", (6, 7, 4), {"bands": (3, 0, 1)}),
    ],
)
def test_arrays_of_pixels_are_packed_without_loss(
    feedline, server, tmp_path, dtype, shape, options
):
    images = (np.random.default_rng(0).integers(0, 4, (2, *shape)) * 80).astype(dtype)
    masks = np.arange(2 * 6 * 7).reshape(2, 6, 7)
    np.savez(tmp_path / "data.npz", image=images, mask=masks)
    feedline("pack", tmp_path / "data.npz", tmp_path / "out")
    fields = [Field("image", [ops.Decode(**options)]), Field("mask", [ops.Mask()])]
    arrays, shards = (
        Loader(Recipe(tmp_path / name, fields, 2), server).peek() for name in ("data.npz", "out")
    )
    assert np.array_equal(shards["image"], arrays["image"])
    assert np.array_equal(shards["mask"], masks)
