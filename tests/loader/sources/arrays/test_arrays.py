"""NumPy files and arrays in memory, compared with the arrays and with the same images as PNGs."""

import copy
import os
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

from feedline import Field, Loader, Recipe, ops, presets, sources
from feedline_loader.limits import DataLimits
from feedline_protocol.errors import AccessError, LimitError, RecipeError, SourceError, StateError
from support.batches import fingerprints
from support.file_sources import column, open_local

X = np.random.default_rng(0).integers(0, 256, (12, 8, 10, 3), np.uint8)
Y = np.repeat([0, 1, 2], 4)


def arrays_of(source):
    rows = source.read(np.arange(source.count)[::-1], source.columns())
    assert not rows.errors
    return {name: np.asarray(values)[::-1].tolist() for name, values in rows.columns.items()}


def decoded(source, server, **options):
    recipe = Recipe(source, [Field("image", [ops.Decode(**options)])], batch_size=100)
    with Loader(recipe, server) as loader:
        return loader.peek()["image"]


@pytest.fixture(scope="module")
def pngs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pngs")
    for number, (image, label) in enumerate(zip(X, Y, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"{label}/{number:02}.png")
    return folder


def test_every_way_to_store_arrays_gives_the_same_samples_and_digests(data):
    np.save(data / "x.npy", X)
    np.save(data / "y.npy", Y.astype(">i2"))
    np.save(data / "fortran.npy", np.asfortranarray(X))
    np.savez(data / "unnamed.npz", X, Y)
    np.savez(data / "planar.npz", images=X.transpose(0, 3, 1, 2).copy(), labels=Y[:, None])
    np.savez_compressed(data / "compressed.npz", X=X, y=Y.astype(np.uint8))
    digests = set()
    for spec in (
        sources.Arrays("x.npy", label="y.npy"),
        sources.Arrays(image="fortran.npy", label=data / "y.npy"),
        *map(sources.Auto, ("unnamed.npz", "planar.npz", "compressed.npz")),
    ):
        source = open_local(spec, data)
        assert arrays_of(source) == {"image": X.tolist(), "label": Y.tolist()}
        assert source.num_classes == 3
        digests.add((source.listing_digest, source.content_digest))
    assert len(digests) == 1
    np.save(data / "x.npy", X[::-1])
    unlabelled = open_local(sources.Auto("x.npy"), data)
    assert unlabelled.content_digest != source.content_digest
    with pytest.raises(SourceError, match="Pass label="):
        unlabelled.require("label")


@pytest.mark.parametrize(
    ("image", "label"),
    [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}X", "{}Y"), ("X{}", "y{}")],
)
def test_the_names_of_keras_and_medmnist(data, image, label):
    parts = {"test": slice(6), "train": slice(6, None)}
    arrays = {image.format(part): X[rows] for part, rows in parts.items()}
    arrays |= {label.format(part): Y[rows, None] for part, rows in parts.items()}
    np.savez_compressed(data / "a.npz", **arrays)
    with pytest.raises(SourceError, match=f"image='{image.format('train')}'"):
        open_local(sources.Auto("a.npz"), data)
    for part, rows in parts.items():
        source = open_local(sources.Arrays("a.npz", image=image.format(part)), data)
        assert arrays_of(source) == {"image": X[rows].tolist(), "label": Y[rows].tolist()}
        assert f"labels are the array {label.format(part)!r}" in source.layout
    with pytest.raises(SourceError, match="image='val' is not in"):
        open_local(sources.Arrays("a.npz", image="val"), data)


def test_labels_that_are_not_chosen_give_a_warning(data):
    np.savez(data / "a.npz", data=X, fine_labels=Y, coarse_labels=Y // 2, quality=Y)
    (warning,) = open_local(sources.Auto("a.npz"), data).warnings
    assert "'fine_labels' (12,), 'coarse_labels' (12,). Choose one with label=" in warning
    assert not open_local(sources.Arrays("a.npz", label="fine_labels"), data).warnings


def test_several_class_names_for_each_image_are_a_set(data):
    np.savez(data / "a.npz", x=X[:2], y=[["b", "a"], ["a", "c"]])
    source = open_local(sources.Auto("a.npz"), data)
    assert source.labels_are_sets
    assert column(source, "class_name") == ["b, a", "a, c"]


def test_names_flags_masks_and_other_columns(data):
    names, flags = np.array(["cat", "dog", "ant"])[Y], np.eye(3, dtype=bool)[Y]
    objects = np.full(12, None)
    np.savez(data / "a.npz", x=X, y=names, masks=X[..., :1], flags=flags, age=Y / 2, note=objects)
    source = open_local(sources.Auto("a.npz"), data)
    assert source.classes == ("ant", "cat", "dog")
    assert arrays_of(source) == {
        "image": X.tolist(),
        "label": ((Y + 1) % 3).tolist(),
        "mask": X[..., 0].tolist(),
        "flags": flags.tolist(),
        "age": (Y / 2).tolist(),
        "class_name": names.tolist(),
    }
    source = open_local(sources.Arrays("a.npz", label="flags", classes=["cat", "dog", "ant"]), data)
    assert source.is_multi_hot
    assert column(source, "class_name") == column(source, "y") == names.tolist()


def test_whole_floats_are_classes_only_with_class_names(data):
    np.savez(data / "a.npz", x=X, y=Y.astype(float))
    for classes, dtype in ((None, np.float32), (["a", "b", "c"], np.int64)):
        source = open_local(sources.Arrays("a.npz", classes=classes), data)
        labels = source.read(np.arange(12), ["label"]).columns["label"]
        assert (labels.dtype, labels.tolist()) == (dtype, Y.tolist())


def test_a_changed_column_stops_only_the_checkpoints_that_read_it(server, tmp_path):
    def loader(name, column):
        return Loader(Recipe(tmp_path / name, [Field(column)], batch_size=4), server)

    np.savez(tmp_path / "a.npz", x=X, y=Y, age=Y + 1, weight=Y / 2)
    np.savez_compressed(tmp_path / "b.npz", x=X, y=Y, age=Y + 2, weight=Y / 2)
    with loader("a.npz", "weight") as old, loader("b.npz", "weight") as new:
        next(batches := iter(old))
        new.load_state_dict(old.state_dict())
        assert fingerprints(new, "weight") == fingerprints(batches, "weight")
    with loader("a.npz", "age") as old, loader("b.npz", "age") as new:
        next(batches := iter(old))
        with pytest.raises(StateError):
            new.load_state_dict(old.state_dict())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(data):
    trap = np.full(12, Trap(str(data / "sprung")))
    np.save(data / "a.npy", trap)
    np.savez_compressed(data / "a.npz", x=X, y=trap)
    np.save(data / "dict.npy", {"x": trap})
    for name in ("a.npy", "a.npz", "dict.npy"):
        with pytest.raises(SourceError, match="pickles are never loaded"):
            open_local(sources.Auto(name), data)
    assert not (data / "sprung").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.reshape(12, -1)}, "Reshape flat rows"),
        ({"x": X[:0]}, r"has the shape \(0,"),
        ({"x": np.zeros((2, 13, 8, 8), np.uint8)}, "Pass channels_first="),
        ({"x": X, "y": Y[:5]}, "there are 12 images"),
        ({"x": X.astype(complex)}, "has the type complex128"),
    ],
)
def test_arrays_that_are_not_images_with_labels(data, arrays, message):
    np.savez(data / "a.npz", **arrays)
    with pytest.raises(SourceError, match=message):
        open_local(sources.Auto("a.npz"), data)


def test_damaged_files(data):
    np.save(data / "a.npy", X)
    np.savez_compressed(data / "a.npz", x=np.random.default_rng(0).integers(0, 256, (9, 99, 99)))
    npy, npz = (data / "a.npy").read_bytes(), (data / "a.npz").read_bytes()
    for content in (
        npy[:-1],
        npy[:20],
        npy.replace(b"(12", b"((2"),
        npz[:-9],
        npz[:-200] + bytes(50) + npz[-150:],
        b"",
    ):
        (data / "bad.npy").write_bytes(content)
        with pytest.raises(SourceError, match="truncated or damaged"):
            open_local(sources.Arrays("bad.npy"), data)


def test_limits_and_roots(data):
    with zipfile.ZipFile(data / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        np.save(data / "x.npy", np.zeros((64, 256, 256), np.uint8))
        archive.write(data / "x.npy", "x.npy")
    with pytest.raises(LimitError, match="would take 4,194,304 bytes of memory"):
        open_local(sources.Auto("bomb.npz"), data, limits=DataLimits(max_record_bytes=1 << 20))
    with pytest.raises(LimitError, match="rows of 65,536 bytes"):
        open_local(sources.Auto("x.npy"), data, limits=DataLimits(max_record_bytes=1000))
    np.save(data.parent / "y.npy", np.zeros(64))
    with pytest.raises(AccessError):
        open_local(sources.Arrays("x.npy", label="../y.npy"), data)


def test_a_file_that_is_saved_again_is_noticed(data):
    np.save(data / "x.npy", X)
    os.utime(data / "x.npy", (1, 1))
    source = open_local(sources.Auto("x.npy"), data)
    np.save(data / "x.npy", X[:2])
    assert not source.is_current()
    with pytest.raises(SourceError, match="has changed"):
        arrays_of(source)


def test_cifar_train_gives_the_batches_of_the_same_images_as_files(any_server, pngs, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)

    def epoch(source):
        with Loader(presets.cifar_train(source, batch_size=4, size=8), any_server) as loader:
            return fingerprints(loader), fingerprints(loader, "label")

    assert epoch(tmp_path / "a.npz") == epoch(pngs)
    assert epoch(sources.Mix([tmp_path / "a.npz", pngs])) == epoch(sources.Mix([pngs, pngs]))


def test_decode_converts_channels_and_types(server, pngs, tmp_path):
    def saved(array, name):
        np.save(tmp_path / name, array)
        return tmp_path / f"{name}.npy"

    grey = np.array([Image.fromarray(image).convert("L") for image in X])
    assert np.array_equal(decoded(saved(X, "rgb"), server, channels=1)[..., 0], grey)
    assert np.array_equal(decoded(saved(grey, "grey"), server), np.stack([grey] * 3, -1))
    assert np.array_equal(decoded(saved(X.astype(int), "int"), server), X)
    floats, bands = saved(X / 255, "floats"), saved(np.concatenate([X, X], 3)[..., :4], "bands")
    assert np.array_equal(decoded(floats, server), X)
    assert np.array_equal(decoded(saved(np.float16(X / 254.9), "half"), server), X)
    levels = saved(X / 1, "levels")
    assert np.array_equal(decoded(levels, server, value_range=(0, 255)), X)
    assert np.array_equal(decoded(bands, server, bands=(3, 1, 2)), X)
    both = decoded(sources.Mix([floats, pngs]), server, value_range=(0, 1), bands=(2, 1, 0))
    assert np.array_equal(both, np.concatenate([X, X])[..., ::-1])
    for path, option in (
        (levels, "value_range"),
        (saved(X / 127.5 - 1, "centred"), "value_range"),
        (saved(X * np.nan, "nan"), "value_range"),
        (saved(X * np.uint16(9), "deep"), "value_range"),
        (bands, "bands"),
    ):
        with pytest.raises(SourceError, match=rf"Decode\({option}="):
            decoded(path, server)


def test_a_recipe_with_arrays_in_memory_is_a_value():
    recipe = presets.cifar_train(sources.Arrays(image=X, label=Y), batch_size=4)
    for other in (pickle.loads(pickle.dumps(recipe)), copy.deepcopy(recipe), recipe.replace()):
        assert (other, hash(other)) == (recipe, hash(recipe))
        assert np.array_equal(other.source.image.data, X)
    assert sources.Arrays(image=np.asfortranarray(X), label=list(Y)) == recipe.source
    assert sources.Arrays(image=X, label=Y[::-1]) != recipe.source
    assert len(str(recipe.to_dict())) < 2000
    with pytest.raises(RecipeError, match=r"array in memory.*np\.savez"):
        recipe.to_json()
    with pytest.raises(RecipeError, match="by keyword"):
        sources.Arrays(X, Y)
    for ragged in ([X[0], X[0, 1:]], np.array(["cat", None, 1], object), {"x": X}):
        with pytest.raises(RecipeError, match="rows of one shape"):
            sources.Arrays(image=X, label=ragged)


@pytest.mark.slow
def test_arrays_in_memory_need_a_private_server(server, tmp_path):
    big = np.tile(X, (1, 4, 4, 1)).repeat(8, axis=0)
    names = np.array(["cat", "dog", "eel"], object)[Y.repeat(8)]
    fields = [Field("image", [ops.Decode()]), Field("label")]
    recipe = Recipe(sources.Arrays(image=big, label=names), fields, batch_size=len(big))
    options = {"device": "cpu", "root": str(tmp_path), "max_message_bytes": 1 << 16}
    with Loader(pickle.loads(pickle.dumps(recipe)), server_options=options) as loader:
        assert np.array_equal(loader.peek()["image"], big)
        assert (loader.peek()["label"] == Y.repeat(8)).all()
        assert loader.classes == ["cat", "dog", "eel"]
        other = recipe.replace(source=sources.Arrays(image=(changed := X.copy()), label=Y))
        with pytest.raises(SourceError, match="Pickle the recipe instead"):
            len(Loader(Recipe.from_dict(other.to_dict())))
        for _ in range(2):  # The second loader finds the server's copy written again.
            with Loader(other) as second:
                assert np.array_equal(second.peek()["image"], X)
        changed[0] += 1
        with pytest.raises(RecipeError, match="has changed since"):
            len(Loader(other))
    with pytest.raises(AccessError, match=r"private server.*np\.savez"):
        len(Loader(recipe, server))
