"""Plain functions in `ops.Call`. A native recipe that does the same gives the right answer."""

import collections
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from feedline import Field, Loader, Recipe, RecipeError, SampleError, SourceError, ops, sources
from support.batches import ids_of
from support.records import Records, as_lists, epoch_of
from support.servers import Server, eventually

pytestmark = pytest.mark.usefixtures("private")

CROP = ops.CenterCrop((40, 48))
NORMALIZE = ops.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
MIRROR = ops.Call(lambda image: image[:, ::-1])
FLIP = ops.RandomHorizontalFlip(1)


def recipe_of(photos, *steps, **options):
    fields = [Field("image", [ops.Decode(), *steps]), Field("label")]
    return Recipe(sources.Folder(photos), fields, **{"batch_size": 24, **options})


def images_of(photos, *steps):
    (batch,) = epoch_of(recipe_of(photos, *steps), None)
    return batch["image"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([CROP], []),
        ([], [CROP]),
        ([CROP], [NORMALIZE, ops.Layout("CHW")]),
        ([CROP], [ops.RandomCrop(30), ops.ColorJitter(0.4), NORMALIZE, ops.Cast("float16")]),
        ([CROP], [NORMALIZE, ops.Layout("CHW"), ops.RandomErasing(1)]),
        ([CROP, NORMALIZE], [ops.Layout("CHW"), ops.Cast("float16")]),
        ([], [ops.Pad()]),
    ],
)
def test_native_ops_run_before_and_after_a_call(photos, before, after):
    called = images_of(photos, *before, MIRROR, *after)
    native = images_of(photos, *before[:1], FLIP, *before[1:], *after)
    assert (called.dtype, called.shape) == (native.dtype, native.shape)
    np.testing.assert_allclose(called, native, atol=2e-3)


def test_a_field_may_have_several_calls(photos):
    invert = ops.Call(lambda image: 255 - image)
    called = images_of(photos, MIRROR, CROP, invert, invert, ops.RandomVerticalFlip(1), invert)
    assert np.array_equal(called, 255 - images_of(photos, FLIP, CROP)[:, ::-1])


def test_the_dali_engine_and_a_compact_batch_give_the_same_values(photos):
    tail = NORMALIZE, ops.Layout("CHW")
    recipe = recipe_of(photos, CROP, ops.Call(ImageOps.mirror, input="pillow"), *tail)
    flags = "--engine", "dali", "--shared-memory", 0, "--allow-code", "PIL.ImageOps"
    with Server(photos, *flags) as server:
        (batch,) = epoch_of(recipe, server.address)
    np.testing.assert_allclose(batch["image"], images_of(photos, CROP, FLIP, *tail), atol=0.02)


def test_a_function_may_take_and_return_pillow_images(photos):
    mirrored = images_of(photos, CROP, ops.Call(ImageOps.mirror, input="pillow"))
    assert np.array_equal(mirrored, images_of(photos, CROP, FLIP))
    grey = images_of(photos, CROP, ops.Call(ImageOps.grayscale, input="pillow"), ops.Layout("CHW"))
    expected = [np.asarray(Image.fromarray(each).convert("L")) for each in images_of(photos, CROP)]
    assert np.array_equal(grey, np.stack(expected)[:, None])


def test_a_function_decides_the_channels_and_the_type(photos):
    add_mean = ops.Call(lambda image: np.dstack([image, image.mean(axis=2)]).astype(np.float32))
    result = images_of(photos, CROP, add_mean, ops.Normalize((0, 0, 0, 1)), ops.Layout("CHW"))
    plain = images_of(photos, CROP)
    assert (result.shape, result.dtype) == ((24, 4, 40, 48), np.float32)
    np.testing.assert_allclose(result[:, 3], plain.mean(axis=3) / 255 - 1, atol=1e-6)


def test_floats_are_normalized_in_float32_and_cast_with_saturation(photos):
    plain = images_of(photos, CROP)
    scaled = ops.Call(lambda image: image / 255)
    normalized = images_of(photos, CROP, scaled, ops.Normalize(0.5, 0.25, max_value=1))
    assert normalized.dtype == np.float32
    np.testing.assert_allclose(normalized, plain / 255 * 4 - 2, atol=1e-5)
    cast = images_of(photos, CROP, ops.Call(lambda image: image * 2.0 - 100.25), ops.Cast("uint8"))
    assert np.array_equal(cast, (plain.astype(int) * 2 - 100).clip(0, 255))


def test_a_generator_is_seeded_however_the_function_refers_to_it(photos):
    holder = collections.namedtuple("Holder", "generator")(random.Random())
    hidden = np.random.default_rng()
    methods = collections.deque([random.Random().random, random.random, np.random.uniform])

    class Draw:
        @property
        def generator(self):
            return hidden

        def __call__(self, _):
            values = [holder.generator.random(), self.generator.random(), *(f() for f in methods)]
            random.seed(1), np.random.seed(1)
            assert (methods[1](), methods[2]()) == expected, "these are not the global generators"
            return np.array(values)

    expected = random.Random(1).random(), np.random.RandomState(1).uniform()
    recipe = recipe_of(photos).replace(fields=[Field("label", [ops.Call(Draw())])])
    whole, in_fives = (
        np.concatenate([batch["label"] for batch in epoch_of(each, None)])
        for each in (recipe, recipe.replace(batch_size=5, last_batch="partial"))
    )
    assert np.array_equal(whole, in_fives)
    assert len(np.unique(whole)) == 24 * 5


def test_an_image_may_become_a_number_or_text(photos):
    means = images_of(photos, CROP, ops.Call(lambda image: float(image.mean())))
    assert means.dtype == np.float32
    np.testing.assert_allclose(means, images_of(photos, CROP).mean(axis=(1, 2, 3)), rtol=1e-6)
    assert images_of(photos, CROP, ops.Call(lambda image: str(image.shape))) == ["(40, 48, 3)"] * 24


def test_a_function_takes_any_column(tmp_path):
    recipe = Records(tmp_path)(
        [{"label": [1], "caption": b"a b"}, {"label": [2], "caption": b"ccc"}],
        Field("label", [ops.Call(lambda label: {1: 10, 2: 20}[label])]),
        Field(
            "caption", [ops.Text(), ops.Call(lambda text: list(map(len, text.split()))), ops.Pad()]
        ),
        Field(
            "loud",
            [ops.Text(), ops.Call(lambda text: {"up": text.upper()}, output="up")],
            "caption",
        ),
    )
    (batch,) = epoch_of(recipe, None)
    assert as_lists(batch["label"]) == [10, 20]
    assert as_lists(batch["caption"]) == [[1, 1], [3, 0]]
    assert batch["loud"] == ["A B", "CCC"]


def test_a_function_may_change_its_argument(photos):
    def clear(image):
        image[:] = 0
        return image

    fields = [
        Field(name, [ops.Decode(), CROP, *steps], "image")
        for name, steps in {"cleared": [ops.Call(clear)], "kept": []}.items()
    ]
    (batch,) = epoch_of(recipe_of(photos).replace(fields=fields), None)
    assert not batch["cleared"].any()
    assert np.array_equal(batch["kept"], images_of(photos, CROP))


def refuse_first_photo(image):
    if image.shape[:2] == (70, 64):
        raise KeyError("no such colour")
    return image


def test_an_exception_shows_the_users_traceback(photos):
    with pytest.raises(SampleError, match=r"0000\.jpg.*KeyError: 'no such colour'") as raised:
        images_of(photos, ops.Call(refuse_first_photo), CROP)
    assert f'File "{__file__}"' in str(raised.value)
    assert 'raise KeyError("no such colour")' in str(raised.value)
    assert "feedline_loader" not in str(raised.value)


@pytest.mark.filterwarnings("ignore:.*the bad sample")
def test_an_exception_is_a_bad_sample(photos):
    recipe = recipe_of(photos, ops.Call(refuse_first_photo), CROP, on_error="skip")
    assert ids_of(epoch_of(recipe, None)) == list(range(1, 24))
    (batch,) = epoch_of(recipe.replace(on_error="replace"), None)
    assert batch.ids[0] != 0
    assert np.array_equal(batch["image"], images_of(photos, CROP)[batch.ids])


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ([ops.Call(lambda image: None)], SourceError, "returned None"),
        ([ops.Call(lambda image: {"a": image})], SourceError, r"keys \['a'\].*output="),
        ([ops.Call(lambda image: (image, 1))], SourceError, "a field for each item"),
        ([ops.Call(lambda image: object())], SourceError, "cannot be sent"),
        ([ops.Call(lambda image: image / 2), CROP], RecipeError, "CenterCrop needs a uint8"),
        ([ops.Call(lambda image: image[..., :2]), NORMALIZE], RecipeError, "other channels"),
        ([ops.Call(lambda image: image / 255), NORMALIZE], RecipeError, r"max_value=1\)"),
        ([ops.Call(lambda image: 300), ops.Cast("uint8")], SourceError, "300"),
        ([ops.Call("no_such_module:f")], RecipeError, "No module named 'no_such_module'"),
        ([ops.Call("math:pi")], RecipeError, "a float, which cannot be called"),
        (
            [ops.Call(lambda image: image[..., :1] if len(image) == 70 else image), CROP],
            SampleError,
            r"1 channel\(s\), but for most samples uint8 HWC with 3",
        ),
    ],
)
def test_a_function_that_does_not_fit_is_explained(photos, steps, error, message):
    with pytest.raises(error, match=message):
        images_of(photos, *steps)


def test_a_recipe_with_an_object_can_be_pickled_but_not_saved_as_text(photos):
    recipe = recipe_of(photos, CROP, MIRROR)
    (batch,) = epoch_of(pickle.loads(pickle.dumps(recipe)), None)
    assert np.array_equal(batch["image"], images_of(photos, CROP, FLIP))
    with pytest.raises(RecipeError, match='pass "module:name"'):
        recipe.to_toml()
    named = recipe_of(photos, ops.Call(ImageOps.mirror, input="pillow"))
    assert '"PIL.ImageOps:mirror"' in named.to_toml()
    assert Recipe.from_toml(named.to_toml()) == named


def test_what_cannot_be_pickled_is_refused_at_once(tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        pytest.raises(RecipeError, match="at their first use"),
    ):
        ops.Call(lambda image: print(image, file=log))


def test_a_hung_function_does_not_delay_other_loaders(photos, tmp_path):
    def hang(label):
        # Opening the recipe tries samples 0, 4, 8 and so on, which do not hang.
        while label == 1 and not (tmp_path / "go").exists():
            (tmp_path / "hung").touch()
            time.sleep(0.02)
        return label

    labels = [int(index % 4 > 0) for index in range(61)]
    source = sources.Items([next(photos.glob("*/*.jpg"))] * 61, labels)
    recipe = Recipe(source, [Field("label", [ops.Call(hang)])], 1)
    with Loader(recipe, prefetch=8) as loader, ThreadPoolExecutor(1) as thread:
        batches = thread.submit(list, loader)
        try:
            eventually((tmp_path / "hung").exists)
            assert len(images_of(photos, CROP, MIRROR)) == len(images_of(photos, CROP)) == 24
        finally:
            (tmp_path / "go").touch()
        assert ids_of(batches.result()) == list(range(61))


def test_time_in_the_function_is_named_as_the_bottleneck(photos):
    slow = ops.Call(lambda image: (sum(range(300_000)), image)[1])
    with Loader(recipe_of(photos, CROP, slow, batch_size=4)) as loader:
        list(loader)
        assert loader.stats()["bottleneck"] == "code"
