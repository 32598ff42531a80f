"""`ops.TimmAugment` on both engines, against timm."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy.stats import chi2_contingency, ks_2samp
from timm.data import auto_augment, str_to_pil_interp

from feedline import RecipeError, ops
from feedline_loader.ops import timm_augment
from feedline_loader.ops.timm_augment import Layer, draw_layers
from feedline_protocol.ops.timm_policies import parse_policy
from support.images import picture
from support.in_process import ENGINES, apply_op, draws_for

FILL = (124, 116, 104)
IMAGES = [np.asarray(picture(seed, *size)) for seed, size in enumerate([(48, 71), (90, 37)])]
IMAGES[1] = IMAGES[1] // 2 + 30  # Gives AutoContrast something to do.

# Each adjustment: timm's function, and amounts to try.
ADJUSTMENTS = {
    "Rotate": (auto_augment.rotate, [-27.3, 0, 11]),
    "ShearX": (auto_augment.shear_x, [-0.271, 0.13]),
    "ShearY": (auto_augment.shear_y, [-0.13, 0.271]),
    "TranslateXRel": (auto_augment.translate_x_rel, [-0.405, 0.11]),
    "TranslateYRel": (auto_augment.translate_y_rel, [-0.11, 0.405]),
    "AutoContrast": (lambda image, _, **options: auto_augment.auto_contrast(image), [0]),
    "Equalize": (lambda image, _, **options: auto_augment.equalize(image), [0]),
    "Brightness": (auto_augment.brightness, [0.1, 1.81]),
    "Color": (auto_augment.color, [0, 1.81]),
    "Contrast": (auto_augment.contrast, [0.1, 1.81]),
    "Sharpness": (auto_augment.sharpness, [0.1, 1.81]),
    "Posterize": (auto_augment.posterize, [-1, 0, 1, 4, 8, 9]),
    "Solarize": (auto_augment.solarize, [0, 26, 255, 256]),
    "SolarizeAdd": (auto_augment.solarize_add, [0, 99, 128]),
    "Blur": (auto_augment.gaussian_blur, [0.1, 0.4, 1.1, 2]),
}
WARPS = list(ADJUSTMENTS)[:5]


def differences(engine, names, interpolation="bilinear", images=IMAGES, fill=FILL):
    """For each adjustment, amount and image: the absolute differences from timm's pixels."""
    cases = [(n, amount, image) for n in names for amount in ADJUSTMENTS[n][1] for image in images]
    chosen, amounts, inputs = zip(*cases, strict=True)
    layer = Layer({name: np.array(chosen) == name for name in names}, np.array(amounts, float))

    def change(plan):
        op = ops.TimmAugment("rand", interpolation, fill)
        timm_augment.apply_layer(op, plan, layer, draws_for(len(cases)))

    options = {"resample": str_to_pil_interp(interpolation), "fillcolor": fill}
    for (name, amount, image), ours in zip(cases, apply_op(engine, inputs, change), strict=True):
        theirs = ADJUSTMENTS[name][0](Image.fromarray(image.squeeze()), amount, **options)
        yield name, np.abs(ours.astype(int) - np.atleast_3d(theirs))


@pytest.mark.parametrize("engine", ENGINES)
def test_colour_operations_give_timms_pixels(engine):
    for name, difference in differences(engine, [n for n in ADJUSTMENTS if n not in WARPS]):
        if name == "Blur":  # Pillow runs three box filters, and rounds after each.
            assert difference.mean() <= 1
        else:
            assert difference.max() <= (0 if engine == "tuned" else 2), name


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("channels", [1, 3])
def test_geometric_operations_give_timms_pixels(engine, interpolation, channels):
    images, fill = [image[..., :channels].copy() for image in IMAGES], FILL if channels == 3 else 99
    for name, difference in differences(engine, WARPS, interpolation, images, fill):
        if interpolation == "nearest":
            assert difference.any(axis=2).mean() <= 0.005, name
        elif (engine, interpolation) == ("dali", "bicubic"):
            assert difference.mean() <= 2.5, name
        else:
            assert difference.max() <= 1, name


@pytest.mark.parametrize("engine", ENGINES)
def test_a_random_filter_is_bilinear_for_half_of_the_images(engine):
    images = [IMAGES[0][:16, :16]] * 400
    for make in (
        lambda name: ops.TimmAugment("rand-n1-p1-tweights", name),
        lambda name: ops.RandomResizedCrop(12, interpolation=name),
    ):
        mixed, *plain = (
            np.array(apply_op(engine, images, make(name)))
            for name in ("random", "bilinear", "bicubic")
        )
        is_bilinear, is_bicubic = ((mixed == each).all(axis=(1, 2, 3)) for each in plain)
        assert (is_bilinear | is_bicubic).all()
        assert is_bicubic[is_bilinear ^ is_bicubic].mean() == pytest.approx(0.5, abs=0.08)


def timm_policy(text):
    is_rand = text.startswith("rand")
    make = auto_augment.rand_augment_transform if is_rand else auto_augment.auto_augment_transform
    return make(text, {"img_mean": FILL})


TABLES = ["v0", "v0r", "original", "originalr", "3a"]
RAND = ["rand", "rand-inc1", "rand-inc0-m3-p0.3", "rand-t3a", "rand-t3aw", "rand-tweights"]


@pytest.mark.parametrize("text", TABLES + RAND)
def test_the_tables_are_timms(text):
    ours, theirs = parse_policy(text), timm_policy(text)
    rows = theirs.policy if text in TABLES else [[op] for op in theirs.ops]
    assert ours.sub_policies == tuple(
        tuple((op.name, op.prob, op.magnitude) for op in row) for row in rows
    )
    if getattr(theirs, "choice_weights", None) is None:
        assert ours.weights is None
    else:
        assert np.divide(ours.weights, sum(ours.weights)) == pytest.approx(theirs.choice_weights)


def drawn_by_timm(text, count, monkeypatch):
    """For each image, the (adjustment, amount) pairs that timm applies to it."""
    names = {function: name for name, (function, _) in ADJUSTMENTS.items()}
    names |= {auto_augment.auto_contrast: "AutoContrast", auto_augment.equalize: "Equalize"}
    others = {
        auto_augment.invert: lambda: ("Solarize", 0),
        auto_augment.desaturate: lambda factor: ("Color", 1 - factor),
        auto_augment.gaussian_blur_rand: lambda factor: ("Blur", random.uniform(0.1, 2 * factor)),
    }

    def recorder(function):
        describe = others.get(function, lambda amount=0: (names[function], amount))
        return lambda applied, *amount, **options: [*applied, describe(*amount)]

    recorders = {name: recorder(function) for name, function in auto_augment.NAME_TO_OP.items()}
    monkeypatch.setattr(auto_augment, "NAME_TO_OP", recorders)
    random.seed(0)
    np.random.seed(0)
    policy = timm_policy(text)
    return [policy([]) for _ in range(count)]


@pytest.mark.parametrize(
    "text",
    [
        "rand-m9-mstd0.5-inc1",
        "rand-m7-n3-p0.8-mstd2",
        "rand-m14-mmax12-mstd101-inc1",
        "rand-m8-n4-mstd3-t3aw",
        "rand-tweights",
        "original-mstd0.5",
        "v0r",
        "3a",
    ],
)
def test_operations_and_magnitudes_have_timms_distributions(text, monkeypatch):
    count = 4000
    theirs = drawn_by_timm(text, count, monkeypatch)
    ours = [[] for _ in range(count)]
    for layer in draw_layers(parse_policy(text), draws_for(count)):
        for name, rows in layer.rows.items():
            for row in np.flatnonzero(rows):
                ours[row].append((name, layer.amounts[row]))

    # How many operations an image gets, which they are, and which one follows which.
    for events in (
        lambda names: [len(names)],
        lambda names: names,
        lambda names: [tuple(names[:2])],
    ):
        counts = [
            Counter(event for image in side for event in events([name for name, _ in image]))
            for side in (ours, theirs)
        ]
        table = [[each[event] for event in counts[0] | counts[1]] for each in counts]
        assert chi2_contingency(table).pvalue > 1e-4
    for name in {name for image in theirs for name, _ in image}:
        amounts = [
            np.round([amount for image in side for each, amount in image if each == name], 9)
            for side in (ours, theirs)
        ]
        if name == "Solarize":  # Thresholds beyond the levels all act alike.
            amounts = [np.clip(each, 0, 256) for each in amounts]
        assert ks_2samp(*amounts, method="asymp").pvalue > 1e-4, name


def test_a_large_deviation_means_a_uniform_magnitude_in_rand_augment_only():
    assert parse_policy("rand-mstd101").magnitude_std == math.inf
    assert parse_policy("v0-mstd101").magnitude_std == 101


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("randaugment", "must start with one of rand, v0"),
        ("rand-m9-w0", "and not 'w0'"),
        ("rand-m9-inc", "and not 'inc'"),
        ("v0-m9", "after mstd, and not 'm9'"),
        ("rand-m9-m7", "not give m twice"),
        ("rand-n17", "at most 16 after n"),
        ("rand-n1.5", "whole number after n"),
        ("rand-t4a", "t3a, t3aw or tweights"),
        ("rand-n15-t3aw", "n of at most 14"),
    ],
)
def test_a_wrong_string_is_refused(text, message):
    with pytest.raises(RecipeError, match=f"TimmAugment: policy .*{message}"):
        ops.TimmAugment(text)


@pytest.mark.parametrize(
    "op", [ops.TimmAugment("v0", fill=FILL), ops.CenterCrop(99, FILL), ops.RandomAffine(fill=FILL)]
)
def test_a_colour_cannot_fill_a_grey_image(op):
    with pytest.raises(RecipeError, match="one level for an image of one channel"):
        apply_op("tuned", [IMAGES[0][..., :1].copy()], op)
