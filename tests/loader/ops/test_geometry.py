"""Crops, letterboxes and affine maps on both engines, against torchvision."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

from feedline import Field, LimitError, Loader, Recipe, RecipeError, SampleError, ops, presets
from feedline_loader.engines.dali.graph import define_graph, graph_inputs
from feedline_loader.engines.dali.pipelines import DeviceConfig, define_pipeline
from feedline_loader.ops.affine import draw_affine
from feedline_loader.ops.geometry import draw_origin
from feedline_loader.planning.field import IMAGE_OPS, FieldPlan
from feedline_loader.planning.steps import ImageJob
from support.batches import fingerprints
from support.images import encoded, picture
from support.in_process import ENGINES, apply_op, draws_for, plan_for
from support.records import Records, epoch_of

SIZES = np.array([(48, 64), (61, 37), (40, 40), (33, 70)])
IMAGES = [np.asarray(picture(seed, *size)) for seed, size in enumerate(SIZES)]
DRAWN = 1500


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


def on_tensor(function, image, *args, **options):
    return function(torch.tensor(image).permute(2, 0, 1), *args, **options).permute(1, 2, 0).numpy()


def difference(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return np.abs(ours.astype(int) - np.asarray(theirs))


def assert_alike(ours, theirs):
    for mine, other in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert ks_2samp(mine, other, method="asymp").pvalue > 0.001


def test_a_vertical_flip_flips_only_the_chosen_images(engine):
    chosen = draws_for(4).chance(0.5)
    assert 0 < chosen.sum() < 4
    made = apply_op(engine, IMAGES, ops.RandomVerticalFlip())
    for image, ours, flipped in zip(IMAGES, made, chosen, strict=True):
        assert np.array_equal(ours, image[::-1] if flipped else image)


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomCrop((30, 21)),
        ops.RandomCrop(36, 4, fill=90),
        ops.RandomCrop(36, 4, fill=(90, 0, 255)),
        ops.RandomCrop(5, 60, fill=7),
        ops.RandomCrop(36, (9, 14), padding_mode="edge"),
        ops.RandomCrop(40, (9, 14, 3, 20), padding_mode="reflect"),
        ops.RandomCrop(44, 12, padding_mode="symmetric"),
        ops.RandomCrop(56, pad_if_needed=True),
    ],
)
def test_a_random_crop_is_torchvisions_pad_and_crop(engine, op):
    origins = draw_origin(op, SIZES, draws_for(4))
    for image, ours, origin in zip(IMAGES, apply_op(engine, IMAGES, op), origins, strict=True):
        padded = F.pad(Image.fromarray(image), [70], op.fill, op.padding_mode)
        theirs = F.crop(padded, *(origin + 70).tolist(), *np.resize(op.size, 2).tolist())
        assert np.array_equal(ours, theirs)


def test_any_chain_of_crops_pads_and_flips_is_the_same_on_both_engines():
    """The tuned engine fuses padding with its neighbours, and DALI runs each step on its own."""
    choices = [
        ops.CenterCrop((30, 50)),
        ops.CentralFraction(0.6),
        ops.RandomHorizontalFlip(),
        ops.RandomCrop(34, 9, pad_if_needed=True, fill=200),
        ops.RandomCrop(38, 5, pad_if_needed=True, padding_mode="reflect"),
    ]
    for chain in itertools.permutations(choices, 3):

        def add_chain(plan, chain=chain):
            draws = draws_for(len(IMAGES))
            for op in chain:
                IMAGE_OPS[type(op)](op, plan, draws)

        fused, separate = (apply_op(engine, IMAGES, add_chain) for engine in ENGINES)
        assert np.array_equal(fused, separate), chain


@pytest.mark.parametrize(
    "options",
    [{"padding": 4}, {"padding": (1, 6)}, {"padding": (0, 1, 2, 7), "pad_if_needed": True}],
)
def test_crops_are_placed_as_torchvisions_are(options):
    shape = (20, 33) if options.get("pad_if_needed") else (32, 35)
    ours = draw_origin(ops.RandomCrop(32, **options), np.tile(shape, (DRAWN, 1)), draws_for(DRAWN))
    torch.manual_seed(0)
    crop, image = v2.RandomCrop(32, **options), [torch.empty(1, *shape)]
    drawn = [crop.make_params(image) for _ in ours]
    theirs = np.array([(p["top"] - p["padding"][1], p["left"] - p["padding"][0]) for p in drawn])
    assert_alike(ours, theirs)
    assert np.array_equal([ours.min(0), ours.max(0)], [theirs.min(0), theirs.max(0)])


def test_random_sizes_are_torchvisions():
    sizes = plan_for([IMAGES[0]] * DRAWN, ops.RandomResize(20, 30)).size
    torch.manual_seed(0)
    resize, image = v2.RandomResize(20, 30), torch.empty(1, 48, 64)
    theirs = [tuple(resize(image).shape[1:]) for _ in range(300)]
    assert_alike(sizes, theirs)
    assert set(map(tuple, sizes.tolist())) == set(theirs)


def test_the_longer_side_is_resized_as_torchvisions_max_size(engine):
    made = apply_op(engine, IMAGES, ops.Resize(50, side="longer"))
    for image, ours in zip(IMAGES, made, strict=True):
        assert difference(ours, F.resize(Image.fromarray(image), None, max_size=50)).mean() <= 0.4


@pytest.mark.parametrize(("align", "top", "left"), [("center", 6, 11), ("top_left", 0, 0)])
def test_a_letterbox_keeps_the_ratio_and_fills_the_rest(engine, align, top, left):
    made = apply_op(engine, IMAGES[::3], ops.Letterbox((30, 40), fill=114, align=align))
    made += apply_op(engine, IMAGES[1:2], ops.Letterbox((30, 40), fill=114, align=align))
    places = [((30, 40), (0, 0)), ((18, 40), (top, 0)), ((30, 18), (0, left))]
    for row, ours, (size, (y, x)) in zip((0, 3, 1), made, places, strict=True):
        theirs = Image.new("RGB", (40, 30), (114,) * 3)
        theirs.paste(F.resize(Image.fromarray(IMAGES[row]), size), (x, y))
        assert difference(ours, theirs).mean() <= 0.4


def assert_warped_alike(ours, theirs, interpolation):
    found = difference(ours, theirs)
    if interpolation == "nearest":
        assert found.any(axis=2).mean() <= 0.001
    else:
        assert found.max() <= 1


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("expand", [False, True])
def test_rotation_matches_torchvision(engine, interpolation, expand):
    made = apply_op(engine, IMAGES, ops.RandomRotation((25, 25), interpolation, expand))
    for image, ours in zip(IMAGES, made, strict=True):
        theirs = on_tensor(F.rotate, image, 25, InterpolationMode(interpolation), expand)
        assert_warped_alike(ours, theirs, interpolation)


def test_a_quarter_turn_that_expands_loses_and_gains_nothing(engine):
    made = apply_op(engine, IMAGES, ops.RandomRotation((90, 90), expand=True))
    for image, ours in zip(IMAGES, made, strict=True):
        assert np.array_equal(ours, np.rot90(image))


@pytest.mark.parametrize(
    ("interpolation", "fill"), [("nearest", 99), ("nearest", (9, 99, 255)), ("bilinear", 0)]
)
def test_affine_maps_match_torchvision(engine, interpolation, fill):
    op = ops.RandomAffine(40, (0.2, 0.1), (0.7, 1.4), 20, (5, 15), interpolation, fill)
    drawn, mode = draw_affine(op, SIZES, draws_for(4)), InterpolationMode(interpolation)
    for row, ours in enumerate(apply_op(engine, IMAGES, op)):
        angle, shift, scale, *shear = (values[row].tolist() for values in drawn.values())
        theirs = on_tensor(
            F.affine, IMAGES[row], angle, shift[::-1], scale, shear, mode, fill or None
        )
        assert_warped_alike(ours, theirs, interpolation)


def test_affine_parameters_are_drawn_as_torchvisions_are():
    op = ops.RandomAffine(30, (0.2, 0.05), (0.5, 1.5), 10, (0, 20))
    drawn = draw_affine(op, np.tile((60, 100), (DRAWN, 1)), draws_for(DRAWN))
    torch.manual_seed(0)
    affine = v2.RandomAffine(30, (0.2, 0.05), (0.5, 1.5), (-10, 10, 0, 20))
    params = [affine.make_params([torch.empty(1, 60, 100)]) for _ in range(DRAWN)]
    theirs = [(p["angle"], *p["translate"][::-1], p["scale"], *p["shear"]) for p in params]
    assert_alike(np.column_stack(list(drawn.values())), theirs)


def test_the_draws_that_saved_runs_depend_on_stay_the_same():
    size = np.array([[32, 48]] * 2)
    assert draw_origin(ops.RandomCrop(32, 4), size, draws_for(2)).tolist() == [[2, 17], [1, 3]]
    drawn = draw_affine(ops.RandomAffine(30, (0.2, 0.2), (0.5, 2), 10, 10), size, draws_for(2))
    first = np.column_stack(list(drawn.values()))[0]
    assert first == pytest.approx([16.601, 5, -8, 1.507, 5.038, -2.36], abs=0.001)


def test_boxes_follow_as_torchvisions_do(tmp_path, server):
    box = [20.0, 10.0, 44.0, 30.0]
    steps = [ops.RandomVerticalFlip(1), ops.Letterbox(128), ops.RandomRotation((20, 20))]
    recipe = Records(tmp_path)(
        [{"image": encoded(picture(0, 48, 64)), "box": box}],
        Field("image", [ops.Decode(), *steps]),
        Field("boxes", [ops.Boxes(["box"], "pixels")]),
    )
    theirs = tv_tensors.BoundingBoxes([box], format="XYXY", canvas_size=(48, 64))
    theirs = F.rotate(F.pad(F.resize(F.vertical_flip(theirs), [96, 128]), [0, 16]), 20)
    assert epoch_of(recipe, server)[0]["boxes"][0] == pytest.approx(theirs.numpy(), abs=0.01)


EVERY_OP = [
    ops.Decode(),
    ops.RandomResize(40, 60),
    ops.RandomCrop(48, 2, pad_if_needed=True),
    ops.RandomVerticalFlip(),
    ops.RandomRotation(30, expand=True),
    ops.RandomAffine(shear=10, interpolation="bilinear"),
    ops.Letterbox((32, 40)),
    ops.Normalize(),
    ops.RandomErasing(value="random"),
]


def test_samples_are_the_same_bytes_at_any_batch_size(photos, any_server):
    recipe = presets.cifar_train(photos, batch_size=24, last_batch="partial")
    recipe = recipe.replace(fields=[Field("image", EVERY_OP)])
    whole = fingerprints(epoch_of(recipe, any_server))
    assert fingerprints(epoch_of(recipe.replace(batch_size=5), any_server)) == whole


def test_all_pixel_work_runs_on_the_gpu():
    field, config = FieldPlan(Field("image", EVERY_OP)), DeviceConfig(1, gpu=0)
    views = {"image": field.plan(SIZES, draws_for(4)).view()}
    job = ImageJob([b"a"] * 4, field.decode_op, views, SIZES)
    pipeline = define_pipeline(
        lambda nodes: define_graph(job, nodes, config), graph_inputs(job), config
    )
    pipeline._build_graph()
    found = [(each._op.schema.Name(), each._op.device) for each in pipeline._ops]
    work = [(name, device) for name, device in found if "ExternalSource" not in name]
    assert work[0] == ("decoders__ImageSlice", "mixed")
    assert {device for _, device in work[1:]} == {"gpu"}
    assert [name for name, _ in work].count("WarpAffine") == 2


def test_the_cifar_preset_shifts_and_flips_without_resizing(tmp_path, any_server):
    pixels = np.asarray(picture(0, 32, 32))
    examples = [{"image": encoded(Image.fromarray(pixels), "PNG"), "label": [3]}] * 32
    source = Records(tmp_path)(examples, Field("label")).source
    (batch,) = epoch_of(presets.cifar_train(source, batch_size=32, dtype="uint8"), any_server)
    padded = np.pad(pixels.transpose(2, 0, 1), [(0, 0), (4, 4), (4, 4)])
    crops = {
        padded[:, y : y + 32, x : x + 32][..., ::way].tobytes(): (y, x, way)
        for y, x in np.ndindex(9, 9)
        for way in (1, -1)
    }
    assert len({crops[image.tobytes()] for image in batch["image"]}) > 24
    assert batch["label"].tolist() == [3] * 32


def test_an_image_smaller_than_its_crop_is_a_bad_sample(tmp_path, server):
    examples = [{"image": encoded(picture(0, side, 40))} for side in (40, 20)]
    recipe = Records(tmp_path)(examples, Field("image", [ops.Decode(), ops.RandomCrop(32)]))
    with pytest.raises(SampleError, match=r"20 x 40, too small.*pad_if_needed"):
        list(Loader(recipe, server))


def test_a_canvas_above_the_servers_limit_is_refused_though_it_is_never_delivered(photos, server):
    image = Field("image", [ops.Decode(), ops.RandomCrop(16000, pad_if_needed=True), ops.Resize(8)])
    with pytest.raises(LimitError, match="256,000,000 pixels"):
        epoch_of(presets.cifar_train(photos, batch_size=1).replace(fields=[image]), server)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.RandomCrop(32, (1, 2, 3)), r"padding must be 1, 2 or 4 .*\(1, 2, 3\)"),
        (lambda: ops.RandomCrop(32, -1), "padding .*>= 0.* -1"),
        (lambda: ops.RandomCrop(32, padding_mode="wrap"), "padding_mode must be one of .*'wrap'"),
        (lambda: ops.Letterbox(32, fill=256), "fill .*<= 255.* 256"),
        (lambda: ops.Resize((3, 4), side="longer"), r"size must be one number.*\(3, 4\)"),
        (lambda: ops.RandomResize(40, 40), "max_size must be above min_size.* 40"),
        (lambda: ops.RandomRotation(-5), "degrees must be 0 or more.* -5"),
        (lambda: ops.RandomRotation(1e308), "degrees must be within 720"),
        (lambda: ops.RandomRotation((9, 1)), r"degrees must be \(low, high\).*\(9.0, 1.0\)"),
        (lambda: ops.RandomRotation(9, "bicubic"), "interpolation must be one of .*'bicubic'"),
        (lambda: ops.RandomAffine(translate=(10, 0)), r"translate .*<= 1.*\(10, 0\)"),
        (lambda: ops.RandomAffine(shear_y=90), "shear_y must be within 89 .* 90"),
        (
            lambda: Recipe("x", [Field("a", [ops.Decode(), ops.Normalize(), ops.RandomCrop(3)])]),
            r"ops\[2\], RandomCrop, takes .* before Normalize",
        ),
    ],
)
def test_wrong_arguments_are_refused_with_the_rule_and_the_value(make, message):
    with pytest.raises(RecipeError, match=message):
        make()
