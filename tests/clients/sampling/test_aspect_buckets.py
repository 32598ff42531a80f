import json
import runpy
import shutil
import sys
from itertools import islice

import numpy as np
import pytest
from PIL import Image, ImageOps

from feedline import Field, Loader, Recipe, RecipeError, Sampling, StateError, ops, sources
from support.batches import fingerprints, ids_of
from support.images import encoded, picture
from support.shared import REPOSITORY
from support.tars import tar_bytes

WIDE, SQUARE, TALL = SIZES = [(24, 48), (32, 32), (48, 24)]
# Stored sizes and their buckets. The bound between two buckets is at the ratio 1.414.
SHAPES = {(60, 120): WIDE, (50, 71): WIDE, (50, 70): SQUARE, (16, 16): SQUARE, (96, 36): TALL}
STORED = list(SHAPES) * 5
EXPECTED = [SHAPES[shape] for shape in STORED]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for id, shape in enumerate(STORED):
        path = root / f"class{id // 13}" / f"{id:02}.jpg"
        path.parent.mkdir(exist_ok=True)
        picture(id, *shape).save(path, quality=95, subsampling=0)
    return root


def recipe_of(source, *later_ops, op=None, others=(), **options):
    image = Field("image", [ops.Decode(), op or ops.AspectBuckets(SIZES), *later_ops])
    return Recipe(source, [image, *others], **{"batch_size": 4, "shuffle": True, **options})


def sizes_by_id(recipe, server):
    with Loader(recipe, server) as loader:
        found = sorted((id, batch["image"].shape[1:3]) for batch in loader for id in batch.ids)
    assert [id for id, _ in found] == list(range(len(found)))
    return [size for _, size in found]


def test_each_image_is_fitted_to_the_nearest_size_as_pillow_does(folder, any_server):
    paths = sorted(folder.glob("*/*"))
    with Loader(recipe_of(folder), any_server) as loader:
        batches = list(loader)
        assert (len(loader), loader.fields["image"].shape) == (len(batches), (None, None, 3))
    assert sorted(ids_of(batches)) == list(range(25))
    for batch in batches:
        for id, image in zip(batch.ids, batch["image"], strict=True):
            (height, width), stored = EXPECTED[id], Image.open(paths[id])
            scale = max(height / stored.height, width / stored.width)
            cover = stored.resize([round(side * scale) for side in stored.size], Image.BILINEAR)
            left, top = round((cover.width - width) / 2), round((cover.height - height) / 2)
            expected = np.asarray(cover.crop((left, top, left + width, top + height)), float)
            assert np.abs(image - expected).mean() < 0.6


def test_resuming_on_more_ranks_gives_the_rest_with_the_same_pixels(folder, server):
    recipe = recipe_of(folder, ops.Normalize(), op=ops.AspectBuckets(SIZES, random_crop=True))
    first = [Loader(recipe, server, rank=rank, world_size=2) for rank in range(2)]
    seen = [row for loader in first for row in fingerprints(islice(loader, 2))]
    state = json.loads(json.dumps(first[0].state_dict()))
    for rank in range(3):
        with Loader(recipe, server, rank=rank, world_size=3, shared_memory=False) as loader:
            loader.load_state_dict(state)
            assert loader.upcoming_steps == 2
            seen += fingerprints(loader)
    with Loader(recipe, server) as alone:
        assert sorted(seen) == sorted(fingerprints(alone)) != sorted(fingerprints(alone))


def test_batch_size_may_change_only_between_epochs(folder, server):
    before, after = (Loader(recipe_of(folder, batch_size=size), server) for size in (4, 2))
    for step, _ in enumerate(before):
        if step == 2:
            with pytest.raises(StateError, match="batch_size is 4 in the state and 2 now"):
                after.load_state_dict(before.state_dict())
    after.load_state_dict(before.state_dict())
    rest = iter(after)
    ids = ids_of(islice(rest, 3))
    again = Loader(after.recipe, server)
    again.load_state_dict(after.state_dict())
    assert (again.epoch, sorted(ids + ids_of(again))) == (1, list(range(25)))


def test_masks_paired_images_and_mixing_follow_the_batchs_size(folder, tmp_path, server):
    paths = sorted(folder.glob("*/*"))
    masks = [tmp_path / f"{id}.png" for id in range(len(paths))]
    for id, path in enumerate(masks):
        Image.new("L", STORED[id][::-1], id).save(path)
    source = sources.Items(paths, masks=masks)
    paired = Field("target", [ops.Decode(), ops.SameGeometry()], column="image")
    with Loader(recipe_of(source, others=[Field("mask", [ops.Mask()]), paired]), server) as loader:
        assert loader.fields["mask"].shape == loader.fields["target"].shape[:2] == (None, None)
        for batch in loader:
            np.testing.assert_array_equal(batch["target"], batch["image"])
            assert batch["mask"].shape == batch["image"].shape[:3]
            assert (batch.ids == batch["mask"].T).all()
    labels = [Field("label", [ops.SoftLabels()])]
    mixed = recipe_of(folder, ops.Normalize(), ops.CutMix(), others=labels)
    assert sizes_by_id(mixed, server) == EXPECTED


@pytest.mark.filterwarnings("ignore:.*bad sample")
@pytest.mark.parametrize("on_error", ["replace", "skip"])
def test_bad_samples_do_not_mix_the_sizes(tmp_path, server, on_error):
    members = {}
    for id, shape in enumerate([(60, 120)] * 6 + [(40, 40)] * 3 + [(96, 36)]):
        members[f"{id}.jpg"] = b"no image" if id == 7 else encoded(picture(id, *shape))
        if id not in (2, 9):  # Sample 9 is alone in its bucket.
            members[f"{id}.txt"] = "a caption"
    (tmp_path / "train-0.tar").write_bytes(tar_bytes(members))
    recipe = recipe_of(tmp_path / "train-0.tar", others=[Field("txt")], on_error=on_error)
    with Loader(recipe, server) as loader:
        batches = list(loader)
        assert loader.stats()["bad_samples"] == 3
    assert sorted(batch["image"].shape[1:3] for batch in batches) == [WIDE, WIDE, SQUARE, TALL]
    assert len(ids_of(batches)) == (10 if on_error == "replace" else 7)


def test_sizes_are_those_after_exif_rotation_and_follow_a_changed_file(tmp_path, server):
    exif = Image.Exif()
    exif[274] = 6
    picture(0, 40, 80).save(tmp_path / "a.jpg", exif=exif)
    picture(1, 40, 80).save(tmp_path / "b.bmp")
    assert ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).size == (40, 80)
    assert sizes_by_id(recipe_of(tmp_path), server) == [TALL, WIDE]
    state = Loader(recipe_of(tmp_path, seed=1), server).state_dict()
    # The file keeps its length. Another seed makes the server open the recipe again.
    picture(1, 80, 40).save(tmp_path / "b.bmp")
    assert sizes_by_id(recipe_of(tmp_path, seed=2), server) == [TALL, TALL]
    with pytest.raises(StateError, match="differs in its images' aspect ratios"):
        Loader(recipe_of(tmp_path, seed=1, on_error="skip"), server).load_state_dict(state)


def test_size_columns_are_used_and_gaps_in_them_are_measured(folder, tmp_path, server):
    first, second, third = sorted(folder.glob("*/*"))[:3]
    table = tmp_path / "list.csv"
    table.write_text(f"file,label,h,w\n{first},0,90,30\n{second},0,,\n{third},1,50,70\n")
    op = ops.AspectBuckets(SIZES, size_columns=("h", "w"))
    assert sizes_by_id(recipe_of(table, op=op), server) == [TALL, WIDE, SQUARE]


def test_archives_mixes_subsets_and_arrays(folder, tmp_path, server):
    archive = shutil.make_archive(tmp_path / "shapes", "zip", folder)
    np.save(tmp_path / "pixels.npy", np.zeros((2, 20, 10, 3), np.uint8))
    parts = [archive, sources.Folder(folder, keep_classes=["class1"]), tmp_path / "pixels.npy"]
    expected = EXPECTED + EXPECTED[13:] + [TALL] * 2
    assert sizes_by_id(recipe_of(sources.Mix(parts)), server) == expected
    halves = [sources.Folder(folder, split=sources.Split(part, 0.5)) for part in ("train", "test")]
    ids = [id for half in halves for id in ids_of(Loader(recipe_of(half), server))]
    assert sorted(ids) == list(range(25))


def test_single_samples_and_a_batch_sampler_get_their_buckets_sizes(folder, server):
    with Loader(recipe_of(folder, batch_size=None, shuffle=False), server) as loader:
        assert [sample["image"].shape[:2] for sample in loader] == EXPECTED
        assert loader.sample(4)["image"].shape[:2] == TALL
    with Loader(recipe_of(folder), server, batch_sampler=[[0, 1], [4]]) as loader:
        assert [batch["image"].shape[:3] for batch in loader] == [(2, *WIDE), (1, *TALL)]
    with pytest.raises(RecipeError, match=r"sampler.*AspectBuckets"):
        Loader(recipe_of(folder), server, sampler=range(25))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.AspectBuckets((512, 768)), "pairs of .height, width."),
        (lambda: ops.AspectBuckets([]), "1 to 256 pairs"),
        (lambda: ops.AspectBuckets([(8, 16), (16, 32)]), "differ in aspect ratio"),
        (lambda: ops.RandomApply([ops.AspectBuckets(SIZES)]), "AspectBuckets"),
        (lambda: ops.aspect_sizes(32), "step from 1 to side"),
        (lambda: recipe_of("data", ops.AspectBuckets(SIZES)), "only one AspectBuckets"),
        (lambda: recipe_of("data", ops.AspectBuckets(SIZES), op=ops.Call("a:b")), "before any"),
        (lambda: recipe_of("data", last_batch="wrap"), "last_batch must not be"),
        (lambda: recipe_of("data", sampling=Sampling("balanced")), "weights, repeats or"),
        (lambda: recipe_of("data", sampling=Sampling(epoch_size=9)), "weights, repeats or"),
        (lambda: recipe_of(sources.Mix(["a", "b"], weights=[1, 2])), "weights, repeats or"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises(RecipeError, match=message):
        make()


def test_aspect_sizes_have_about_one_area_and_survive_a_recipe_file():
    wide = [(384, 640), (448, 576)]
    assert ops.aspect_sizes(512) == [*wide, (512, 512), (576, 448), (640, 384)]
    assert ops.aspect_sizes(512, max_ratio=1) == [(512, 512)]
    for side in range(64, 1100, 37):
        sizes = ops.AspectBuckets(ops.aspect_sizes(side, 32, 4)).sizes
        assert all(side**2 / 2 < height * width <= side**2 for height, width in sizes)
    recipe = recipe_of("data", op=ops.AspectBuckets(np.array(SIZES), size_columns=["h", "w"]))
    assert Recipe.from_toml(recipe.to_toml()) == recipe


def test_the_example_gives_each_sample_once_in_batches_of_several_sizes(
    folder, server, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["", str(folder), "--server", server, "--side", "32"])
    runpy.run_path(str(REPOSITORY / "examples" / "aspect_buckets.py"), run_name="__main__")
    lines = [line.partition(") ") for line in capsys.readouterr().out.splitlines()]
    assert sorted(id for *_, ids in lines for id in json.loads(ids)) == list(range(25))
    assert len({shape.partition(", 3, ")[2] for shape, *_ in lines}) > 2
