"""Erasing, MixUp and CutMix against torchvision, run on the same recipe's untouched batch."""

import numpy as np
import pytest
import torch
from scipy.stats import beta, ks_2samp, kstest
from torchvision.transforms import v2

from feedline import Field, Loader, Recipe, RecipeError, SampleError, ops, presets, sources
from feedline_loader.ops.mixing import draw_cut, draw_mix_weight, draw_rectangles
from support.in_process import draws_for
from support.records import Records, epoch_of

DRAWN = 1500
FORMS = [("float32", "CHW"), ("float16", "HWC"), ("uint8", "CHW")]


def training(source="x", **options):
    return presets.imagenet_train(source, **{"batch_size": 6, "size": (24, 30), **options})


def with_ops(recipe, *more):
    image, *others = recipe.fields
    return recipe.replace(fields=[Field("image", [*image.ops, *more]), *others])


def planes(batch, layout="CHW"):
    return batch["image"] if layout == "CHW" else batch["image"].transpose(0, 3, 1, 2)


def rectangle(differs):
    """Top, left, bottom and right of where an array of [..., height, width] is true."""
    rows, columns = np.nonzero(differs)[-2:]
    return int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1


def assert_alike(ours, theirs):
    for mine, other in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert ks_2samp(mine, other, method="asymp").pvalue > 0.001


@pytest.mark.parametrize(("dtype", "layout"), FORMS)
def test_erasing_overwrites_one_rectangle_of_some_images(photos, any_server, dtype, layout):
    recipe = training(photos, batch_size=24, dtype=dtype, layout=layout)
    (plain,) = epoch_of(recipe, any_server)
    (batch,) = epoch_of(with_ops(recipe, ops.RandomErasing(value=(7, 8, 9))), any_server)
    pairs = zip(planes(plain, layout), planes(batch, layout), strict=True)
    erased = [(before, after) for before, after in pairs if (before != after).any()]
    assert 6 <= len(erased) <= 18
    for before, after in erased:
        top, left, bottom, right = rectangle(before != after)
        value = torch.tensor([7, 8, 9])[:, None, None]
        theirs = v2.functional.erase(
            torch.tensor(before), top, left, bottom - top, right - left, value
        )
        assert np.array_equal(after, theirs)


def test_random_erasing_values_are_standard_normal(photos, server):
    recipe = training(photos, batch_size=24)
    (plain,) = epoch_of(recipe, server)
    (batch,) = epoch_of(with_ops(recipe, ops.RandomErasing(1, value="random")), server)
    noise = batch["image"][batch["image"] != plain["image"]]
    assert kstest(noise, "norm").pvalue > 0.001
    assert len(np.unique(noise)) > 0.99 * len(noise) > 3000


@pytest.mark.parametrize("shape", [(224, 224), (12, 300)])
def test_erased_rectangles_are_drawn_as_torchvisions_are(shape):
    (drawn,) = draw_rectangles(ops.RandomErasing(1), np.tile(shape, (DRAWN, 1)), draws_for(DRAWN))
    ours = np.hstack(drawn)[drawn[1].all(axis=1)]
    torch.manual_seed(0)
    erasing, image = v2.RandomErasing(1), [torch.empty(1, *shape)]
    params = [erasing.make_params(image) for _ in range(DRAWN // 3)]
    theirs = [[each[key] for key in "ijhw"] for each in params if each["v"] is not None]
    assert len(ours) / DRAWN == pytest.approx(len(theirs) / len(params), abs=0.07)
    assert_alike(ours, theirs)


def by_torchvision(transform, batch, layout, **params):
    images = torch.tensor(planes(batch, layout)).float()
    labels = torch.tensor(batch["label"])
    params |= {"labels": labels, "batch_size": len(labels)}
    return (transform.transform(each, params).numpy() for each in (images, labels))


def share_kept(mixed, plain):
    row = np.flatnonzero(plain["label"] != np.roll(plain["label"], 1))[0]
    return float(mixed["label"][row, plain["label"][row]])


@pytest.mark.parametrize(("form", "tolerance"), list(zip(FORMS, [1e-5, 0.002, 0.501], strict=True)))
def test_mixup_matches_torchvision(photos, any_server, form, tolerance):
    options = dict(zip(("dtype", "layout"), form, strict=True))
    plains = epoch_of(training(photos, **options), any_server)
    batches = epoch_of(training(photos, mixup=2.0, **options), any_server)
    shares = list(map(share_kept, batches, plains))
    assert len(set(shares)) == 4
    for plain, batch, share in zip(plains, batches, shares, strict=True):
        images, labels = by_torchvision(v2.MixUp(num_classes=3), plain, form[1], lam=share)
        assert (batch["image"].dtype, batch["label"].dtype) == (form[0], "float32")
        assert np.abs(planes(batch, form[1]) - images).max() <= tolerance
        assert np.abs(batch["label"] - labels).max() <= 1e-6


@pytest.mark.parametrize(("dtype", "layout"), FORMS[:2])
def test_cutmix_matches_torchvision(photos, any_server, dtype, layout):
    plains = epoch_of(training(photos, dtype=dtype, layout=layout), any_server)
    batches = epoch_of(training(photos, cutmix=4.0, dtype=dtype, layout=layout), any_server)
    for plain, batch in zip(plains, batches, strict=True):
        top, left, bottom, right = rectangle(planes(plain, layout) != planes(batch, layout))
        params = {
            "box": (left, top, right, bottom),
            "lam_adjusted": 1 - (bottom - top) * (right - left) / (24 * 30),
        }
        images, labels = by_torchvision(v2.CutMix(num_classes=3), plain, layout, **params)
        assert np.array_equal(planes(batch, layout), images)
        assert np.abs(batch["label"] - labels).max() <= 1e-6


@pytest.mark.parametrize("alpha", [0.2, 1.0, 8.0])
def test_mix_weights_follow_the_beta_distribution(alpha):
    assert kstest(draw_mix_weight(alpha, draws_for(20000)), beta(alpha, alpha).cdf).pvalue > 0.001


def test_cuts_are_drawn_as_torchvisions_are():
    draws = draws_for(DRAWN)
    start, stop = draw_cut(draw_mix_weight(1.0, draws), np.tile((40, 90), (DRAWN, 1)), draws)
    torch.manual_seed(0)
    cutmix, image = v2.CutMix(), [torch.empty(2, 1, 40, 90)]
    theirs = [cutmix.make_params(image)["box"] for _ in range(DRAWN)]
    assert_alike(np.hstack([start[:, ::-1], stop[:, ::-1]]), theirs)


def test_the_draws_that_saved_runs_depend_on_stay_the_same():
    size = np.array([[32, 48]] * 2)
    erased = np.hstack(*draw_rectangles(ops.RandomErasing(1), size, draws_for(2)))
    assert erased.tolist() == [[9, 18, 15, 5], [12, 26, 17, 10]]
    assert draw_mix_weight(0.8, draws_for(2)) == pytest.approx([0.70213104, 0.24204776])
    cuts = np.hstack(draw_cut(np.array([0.5, 0.5]), size, draws_for(2)))
    assert cuts.tolist() == [[13, 25, 32, 48], [7, 0, 29, 30]]


def test_each_batch_gets_either_mixup_or_cutmix_and_resumes_identically(photos, server):
    recipe = training(photos, batch_size=2, mixup=8.0, cutmix=8.0)
    plains, batches = epoch_of(training(photos, batch_size=2), server), epoch_of(recipe, server)
    kinds = set()
    for plain, batch in zip(plains, batches, strict=True):
        copied = (batch["image"] == plain["image"]) | (batch["image"] == plain["image"][::-1])
        kinds.add("cut" if copied.all() else "blend" if copied.mean() < 0.1 else "both")
    assert kinds == {"cut", "blend"}
    with Loader(recipe, server) as first, Loader(recipe, server) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        for resumed, batch in zip(second, batches[1:], strict=True):
            assert all(np.array_equal(resumed[name], batch[name]) for name in batch)


def test_a_batch_is_mixed_with_probability_p(photos, server):
    recipe = with_ops(training(photos, batch_size=2), ops.MixUp(8, p=0.5, labels=()))
    pairs = zip(
        epoch_of(recipe, server), epoch_of(training(photos, batch_size=2), server), strict=True
    )
    assert 2 <= sum(np.array_equal(one["image"], other["image"]) for one, other in pairs) <= 10


def test_smoothed_labels_give_torchs_smoothed_loss(photos, server):
    plain = epoch_of(training(photos), server)[0]["label"]
    soft = epoch_of(training(photos, label_smoothing=0.1, num_classes=5), server)[0]["label"]
    logits, loss = torch.arange(30.0).reshape(6, 5).sin(), torch.nn.functional.cross_entropy
    expected = loss(logits, torch.tensor(plain), label_smoothing=0.1).item()
    assert loss(logits, torch.tensor(soft)).item() == pytest.approx(expected)


def test_flags_are_soft_labels_already(server, photos):
    source = sources.Items([next(photos.glob("*/*.jpg"))] * 2, [(1, 0, 1), (0, 0, 1)])
    (batch,) = epoch_of(Recipe(source, [Field("label", [ops.SoftLabels()])], 2), server)
    assert batch["label"].tolist() == [[1, 0, 1], [0, 0, 1]]


def test_errors_that_depend_on_the_data_name_a_remedy(tmp_path, photos, server):
    records, examples = Records(tmp_path), [{"label": [1]}, {"label": [3]}]
    with pytest.raises(RecipeError, match="num_classes must be given, since the source"):
        epoch_of(records(examples, Field("label", [ops.SoftLabels()])), server)
    with pytest.raises(SampleError, match=r"'label' is 3, .* from 0 to 2"):
        epoch_of(records(examples, Field("label", [ops.SoftLabels(3)])), server)
    unsized = [Field("image", [ops.Decode(), ops.MixUp(labels=())])]
    with pytest.raises(RecipeError, match="differ in size"):
        epoch_of(training(photos).replace(fields=unsized), server)


@pytest.mark.parametrize("augment", ["randaugment", "trivialaugment"])
def test_the_whole_modern_recipe_runs_and_survives_toml(photos, server, augment):
    recipe = training(photos, augment=augment, erase=0.5, mixup=0.2, cutmix=1, label_smoothing=0.1)
    kind = ops.RandAugment if augment == "randaugment" else ops.TrivialAugmentWide
    assert recipe.fields[0].ops[3] == kind(interpolation="bilinear")
    assert Recipe.from_toml(recipe.to_toml()) == recipe
    for batch in epoch_of(recipe, server):
        assert batch["label"].sum(axis=1) == pytest.approx(np.ones(6))
        assert batch["label"].min() >= 0.1 / 3 - 1e-6


@pytest.mark.parametrize("preset", [presets.imagenet_train, presets.imagenet_eval])
def test_labels_come_in_the_type_asked_for(photos, server, preset):
    (batch,) = epoch_of(preset(photos, batch_size=24, size=8, label_dtype="int32"), server)
    assert batch["label"].dtype == np.int32
    assert batch["label"].tolist() == (batch.ids // 8).tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: training(mixup=-1), "MixUp: alpha .*>=.* -1"),
        (lambda: training(erase=2), "RandomErasing: p .*<= 1.* 2"),
        (lambda: training(label_smoothing=1.5), "smoothing .*<= 1.* 1.5"),
        (lambda: training(augment="auto"), "augment must be 'randaugment', .* is 'auto'"),
        (lambda: training(cutmix=1, batch_size=None), "batch_size must be 2 or more.* None"),
        (lambda: training(mixup=1, label_dtype="int32"), "label_dtype must be 'float32'.*'int32'"),
        (lambda: training(mixup=1, label_offset=-1), "num_classes must be given.* None"),
        (lambda: with_ops(training(), ops.MixUp()), r"labels must .*SoftLabels.*\('label',\)"),
        (lambda: with_ops(training(mixup=1), ops.CutMix()), "CutMix, takes .* gets a final value"),
        (lambda: with_ops(training(erase=1), ops.Normalize()), "gets an image after RandomErasing"),
        (lambda: with_ops(training(), ops.RandomErasing(value=(1, 2))), "1 value or 3"),
        (
            lambda: with_ops(training(dtype="uint8"), ops.RandomErasing(value="random")),
            "value must be a whole number .* 'random'",
        ),
        (
            lambda: with_ops(presets.segmentation("x", batch_size=2), ops.CutMix(labels=())),
            "Mask must stay aligned with the image, but CutMix",
        ),
    ],
)
def test_wrong_arguments_and_orders_are_refused_with_the_rule_and_the_value(make, message):
    with pytest.raises(RecipeError, match=message):
        make()
