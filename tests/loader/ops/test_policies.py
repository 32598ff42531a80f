"""Ops that only some images go through, and recipes made of them."""

import re

import numpy as np
import pytest

from feedline import Field, Loader, Recipe, RecipeError, ops, presets, sources
from feedline_loader.engines.dali.graph import define_graph, graph_inputs
from feedline_loader.engines.dali.pipelines import DeviceConfig, define_pipeline
from feedline_loader.ops.adjust import filters
from feedline_loader.planning.field import IMAGE_OPS, BatchContext, FieldPlan
from feedline_loader.planning.steps import ImageJob
from support.batches import fingerprints
from support.images import picture
from support.in_process import ENGINES, apply_op, draws_for, plan_for

PIXELS = np.asarray(picture(0, 20, 28))
on_both_engines = pytest.mark.parametrize("engine", ENGINES)


@on_both_engines
@pytest.mark.parametrize(
    "inner",
    [
        [ops.RandomHorizontalFlip(1), ops.RandomSolarize(100, 1)],
        [ops.RandomRotation((30, 30)), ops.RandomApply([ops.GaussianBlur(5, 1)], 1)],
        [ops.CenterCrop(24), ops.Resize((20, 28), "bilinear_tf1"), ops.RandomHorizontalFlip(1)],
    ],
)
def test_an_image_gets_all_of_the_ops_or_none(engine, inner):
    def apply_all(plan):
        for op in inner:
            IMAGE_OPS[type(op)](op, plan, draws_for(1))

    (applied,) = apply_op(engine, [PIXELS], apply_all)
    assert not np.array_equal(applied, PIXELS)
    chosen = draws_for(12).chance(0.4)
    assert 0 < chosen.sum() < 12
    made = apply_op(engine, [PIXELS] * 12, ops.RandomApply(inner, 0.4))
    np.testing.assert_array_equal(made, [applied if each else PIXELS for each in chosen])


@pytest.mark.parametrize(
    ("op", "share"),
    [
        (ops.RandomGrayscale(), 0.1),
        (ops.RandomSolarize(), 0.5),
        (ops.RandomApply([ops.RandomSolarize(p=0.5)], 0.5), 0.25),
        (ops.RandomApply([ops.RandomHorizontalFlip(), ops.RandomHorizontalFlip()], 1), 0.5),
        (ops.RandomApply([ops.RandomSolarize(p=1)], 0), 0),
    ],
)
def test_the_stated_share_of_images_is_changed(op, share):
    made = np.array(apply_op("tuned", [PIXELS] * 2000, op))
    assert (made != PIXELS).any(axis=(1, 2, 3)).mean() == pytest.approx(share, abs=0.03)


@on_both_engines
@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 5, 1), (3, 2, 3)])
def test_images_smaller_than_a_filter_keep_their_flat_colour(engine, shape):
    def change(plan):
        filters.blur(plan, 23, [1e-30, 2, 1e30])
        filters.sharpen(plan, 2)

    assert (np.array(apply_op(engine, [np.full(shape, 77, np.uint8)] * 3, change)) == 77).all()


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomApply([ops.RandomHorizontalFlip(1), ops.RandomAffine(20, (0.1, 0.1))]),
        ops.RandAugment(1),
        ops.TimmAugment("rand-m4-n1-tweights", fill=0),
    ],
)
def test_boxes_and_masks_follow_only_where_an_image_was_moved(op):
    rows, mask = 60, np.zeros((64, 80), np.uint8)
    mask[22:38, 24:44] = 1
    image = np.repeat(mask[:, :, None] * np.uint8(100), 3, axis=2)
    plan = plan_for([image] * rows, op)
    batch = BatchContext({"box": [np.array([24, 22, 44, 38])] * rows}, plans={"image": plan})

    def run_op(value_op, column):
        FieldPlan(Field("x", [value_op])).run_value_ops(column, batch, draws_for(rows))
        return batch.outputs["x"]

    masks = run_op(ops.Mask(ignore=0), [mask] * rows)
    boxes = run_op(ops.Boxes(["box"], "pixels"), [])
    assert 10 < sum(np.array_equal(each, mask) for each in masks) < rows - 10
    made = apply_op("tuned", [image] * rows, op)
    for pixels, moved, (box,) in zip(made, masks, boxes, strict=True):
        assert ((pixels[..., 0] > 50) != moved).sum() <= 4
        y, x = np.nonzero(moved)
        assert box == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=3)


EVERYTHING = [
    ops.Decode(),
    ops.RandomResizedCrop(32),
    ops.RandomApply([ops.ColorJitter(0.4, 0.4, 0.2, 0.1), ops.RandomHorizontalFlip()], 0.8),
    ops.RandomGrayscale(0.2),
    ops.RandomApply([ops.GaussianBlur(5)]),
    ops.RandomSolarize(p=0.2),
    ops.RandAugment(1, fill=(1, 2, 3)),
    ops.TimmAugment("rand-n1"),
    ops.TrivialAugmentWide(interpolation="bilinear"),
    ops.Normalize(0.5, 0.25),
    ops.Layout("CHW"),
]


def test_the_bytes_are_the_same_at_any_batch_size(photos, any_server):
    recipe = Recipe(sources.Folder(photos), [Field("image", EVERYTHING)], shuffle=True)
    assert Recipe.from_json(recipe.to_json()) == recipe

    def at(batch_size):
        with Loader(recipe.replace(batch_size=batch_size), any_server) as loader:
            return fingerprints(loader)

    assert at(24) == at(5) == at(1)


def test_simclr_gives_different_views_of_each_image_at_two_sizes(photos, any_server):
    recipe = presets.simclr(photos, batch_size=12, size=32, local_views=1, local_size=16)
    with Loader(recipe, any_server) as loader:
        batch = next(iter(loader))
        shapes = [batch[name].shape for name in ("view1", "view2", "local1", "label")]
        assert shapes == [(12, 3, 32, 32), (12, 3, 32, 32), (12, 3, 16, 16), (12,)]
        assert (batch["view1"] != batch["view2"]).any(axis=(1, 2, 3)).all()
    assert len({(field.column, field.ops[0]) for field in recipe.fields[:3]}) == 1


def test_all_pixel_work_stays_on_the_gpu_and_all_arguments_on_the_cpu():
    image_field, sizes = FieldPlan(Field("image", EVERYTHING)), np.array([[300, 400], [500, 375]])
    view = image_field.plan(sizes, draws_for(2)).view()
    job, gpu = (
        ImageJob([b"a", b"b"], image_field.decode_op, {"image": view}, sizes),
        DeviceConfig(4, gpu=0),
    )
    pipeline = define_pipeline(lambda nodes: define_graph(job, nodes, gpu), graph_inputs(job), gpu)
    pipeline._build_graph()
    pixels, names = set(), set()
    for each in pipeline._ops:
        spec = each.spec
        inputs = [spec.InputName(i) for i in range(spec.NumInput())]
        arguments = range(spec.NumRegularInput(), spec.NumInput())
        assert not any(inputs[i] in pixels or spec.InputDevice(i) != "cpu" for i in arguments)
        if each._op.device == "mixed" or pixels & {*inputs}:
            assert each._op.device != "cpu", each._op.schema.Name()
            pixels |= {output.name for output in each.outputs}
            names.add(each._op.schema.Name())
    assert names >= {"GaussianBlur", "WarpAffine", "Equalize", "_conditional__Merge"}
    assert [(out.name in pixels, out.device) for out in pipeline._graph_outputs] == [(True, "gpu")]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: ops.ColorJitter(-0.1),
            "brightness must be at least 0, or (low, high), but is -0.1",
        ),
        (lambda: ops.ColorJitter(contrast=(2, 1)), "contrast must be (low, high) with low <= high"),
        (lambda: ops.ColorJitter(saturation=(-1, 1)), "saturation must give factors from 0 to 255"),
        (lambda: ops.ColorJitter(hue=0.6), "from -0.5 to 0.5, but is 0.6"),
        (lambda: ops.ColorJitter(float("nan")), "brightness must be finite, but is nan"),
        (lambda: ops.RandomGrayscale(2), "p is not valid (Expected `float` <= 1.0), but is 2"),
        (lambda: ops.GaussianBlur(22), "kernel_size must be odd, but is 22"),
        (lambda: ops.GaussianBlur(3, 0), "sigma is not valid (Expected `float` > 0.0), but is 0"),
        (lambda: ops.GaussianBlur(3, (2, 1)), "sigma must be (low, high) with low <= high"),
        (lambda: ops.RandomSolarize(0.5), "from 0 to 255, not a fraction of 1, but is 0.5"),
        (lambda: ops.RandAugment(2, 31), "magnitude must be below num_magnitude_bins (31), but is"),
        (lambda: ops.TrivialAugmentWide(1), "num_magnitude_bins is not valid (Expected `int` >= 2"),
        (lambda: ops.RandAugment(interpolation="bicubic"), "one of 'nearest', 'bilinear', but is"),
        (lambda: ops.RandomApply([]), "ops must hold at least one op, but is ()"),
        (lambda: ops.RandomApply([ops.Normalize()]), "into pixels, which Normalize does not"),
        (lambda: ops.RandomApply([ops.Decode()]), "into pixels, which Decode does not"),
        (lambda: Field("x", [*EVERYTHING, ops.ColorJitter()]), "ops[11], ColorJitter, takes"),
        (lambda: presets.simclr("x", batch_size=2, views=0), "views must be a whole number from 1"),
        (lambda: presets.simclr("x", batch_size=2, strength=3), "from 0 to 2.5, but is 3"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_recipe_is_made(make, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        make()
