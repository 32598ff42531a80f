"""`presets.from_torchvision`, compared with torchvision's own ImageFolder."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet50_Weights
from torchvision.transforms import InterpolationMode, v2

from feedline import FeedlineWarning, Field, Loader, RecipeError, ops, presets, sources
from feedline.presets._torchvision import translate
from support.images import picture

MEAN, STD = presets.IMAGENET_MEAN, presets.IMAGENET_STD
BICUBIC, BILINEAR = InterpolationMode.BICUBIC, InterpolationMode.BILINEAR
NEAREST, LANCZOS = InterpolationMode.NEAREST, InterpolationMode.LANCZOS
LEVEL = 1 / 255 / min(STD)
"""The largest step of a normalized pixel."""
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
both_versions = pytest.mark.parametrize("tv", [v1, v2], ids=["v1", "v2"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four images of 40 x 56 in two classes. One is grey, and one has an EXIF orientation."""
    root = tmp_path_factory.mktemp("torchvision")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in "ab":
        (root / name).mkdir()
    picture(0, 40, 56).save(root / "a/0.png")
    picture(1, 40, 56).save(root / "a/1.png", exif=exif)
    picture(2, 40, 56).convert("L").save(root / "b/2.png")
    picture(3, 40, 56).save(root / "b/3.png")
    return root


def assert_same_as_image_folder(server, folder, transform, tolerance):
    samples = list(ImageFolder(folder, transform))
    expected = np.stack([np.asarray(image) for image, _ in samples])
    with Loader(presets.from_torchvision(folder, transform, batch_size=4), server) as loader:
        (batch,) = loader
    assert batch["label"].tolist() == [label for _, label in samples]
    assert (batch["image"].dtype, batch["image"].shape) == (expected.dtype, expected.shape)
    assert np.abs(batch["image"].astype(float) - expected).max() <= tolerance + 1e-5


def kinds(transform):
    return [type(op).__name__ for op in translate(transform).ops]


NATIVE = {
    "none": (None, 0),
    "single": (v1.ToTensor(), 0),
    "pillow": (v1.Compose([v1.CenterCrop((31, 70)), v1.RandomVerticalFlip(1)]), 0),
    "uint8": (v1.Compose([v1.Resize((24, 30), NEAREST), v1.PILToTensor()]), 0),
    "nested": (
        v1.Compose([v2.Compose([v1.Resize([32]), v2.CenterCrop(27)]), v1.Compose([v1.ToTensor()])]),
        2 / 255,
    ),
    "v2": (
        v2.Compose(
            [
                v2.ToImage(),
                v2.RGB(),
                v2.ToDtype(torch.uint8, scale=True),
                v2.Resize(None, max_size=33),
                TO_FLOAT,
                v2.Normalize(MEAN, STD),
                v2.ToPureTensor(),
            ]
        ),
        2 * LEVEL,
    ),
    "unscaled": (v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([9], [2])]), 0),
    "twice": (v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Normalize(0.5, 2)]), 0),
    "floats": (
        v1.Compose([v1.ToTensor(), v1.CenterCrop(50), v1.Normalize(MEAN, STD), v1.Resize(20)]),
        2 * LEVEL,
    ),
    "weights": (ResNet50_Weights.DEFAULT.transforms(crop_size=24, resize_size=30), 2 * LEVEL),
    "bicubic": (v2.Resize((20, 33), 3), 2),
    "padding v1": (v1.RandomCrop((46, 60), (1, 2, 3, 4), fill=(7, 80, 200)), 0),
    "padding v2": (v2.RandomCrop((46, 60), (1, 2, 3, 4), padding_mode="reflect"), 0),
    "colour": (v2.Compose([v2.ColorJitter((0.7, 0.7)), v2.RandomSolarize(99, 1)]), 1),
    "grey": (v1.RandomApply([v1.Grayscale(3), v1.GaussianBlur(5, 1.5)], 1), 1),
    "rotation": (v1.RandomRotation((90, 90), expand=True), 0),
    "bilinear rotation": (
        v2.Compose([v2.ToImage(), v2.RandomRotation((20, 20), BILINEAR, fill=None)]),
        1,
    ),
}


@pytest.mark.parametrize("name", NATIVE)
def test_native_ops_give_torchvisions_pixels(server, folder, name):
    transform, tolerance = NATIVE[name]
    assert "Call" not in kinds(transform)
    assert_same_as_image_folder(server, folder, transform, tolerance)


@both_versions
@pytest.mark.parametrize("angle", [7, 33, 120])
def test_nearest_warps_move_pixels_as_pillow_does(server, folder, tv, angle):
    for transform in (
        tv.RandomRotation((angle, angle), expand=True, fill=(9, 99, 199)),
        tv.RandomAffine((angle, angle), scale=(0.8, 0.8), shear=(5, 5, -9, -9), fill=9),
    ):
        expected = np.stack([image for image, _ in ImageFolder(folder, transform)])
        with Loader(presets.from_torchvision(folder, transform, batch_size=4), server) as loader:
            (batch,) = loader
        assert batch["image"].shape == expected.shape
        assert (batch["image"] != expected).mean() < 0.005


def random_transforms(tv):
    return {
        "crop": [tv.RandomResizedCrop(16, (0.2, 0.7), (0.5, 1.5)), tv.RandomHorizontalFlip(0.2)],
        "pad": [tv.RandomCrop((48, 20), (2, 1), pad_if_needed=True, fill=200)],
        "affine": [tv.RandomAffine(20, (0.3, 0.05), (0.6, 1.1), 15)],
        "colour": [tv.RandomApply([tv.ColorJitter(0.6, 0.3, 0.5, 0.1)], 0.7), tv.RandomGrayscale()],
        "policies": [tv.RandAugment(1, 20), tv.TrivialAugmentWide(fill=128)],
        "erasing": [tv.PILToTensor(), tv.RandomErasing(0.8, (0.1, 0.4), (0.2, 1), value=(0, 0, 0))],
    }


@both_versions
@pytest.mark.parametrize("name", random_transforms(v1))
def test_random_transforms_have_torchvisions_distributions(server, tmp_path, tv, name):
    transform, count = tv.Compose(random_transforms(tv)[name]), 300
    y, x = np.mgrid[:40, :56]
    image = Image.fromarray(np.dstack([6 * y, 4 * x, 200 - 2 * x - y]).astype(np.uint8))
    image.save(tmp_path / "ramp.png")
    assert "Call" not in kinds(transform)
    source = sources.Items([tmp_path / "ramp.png"] * count)
    with Loader(presets.from_torchvision(source, transform, batch_size=count), server) as loader:
        (batch,) = loader
    torch.manual_seed(0)
    expected = np.stack([transform(image) for _ in range(count)])

    def statistics(images):
        images = images.transpose(0, 2, 3, 1) if name == "erasing" else images
        regions = (images, images[:, :6], images[:, :, :6])
        return np.hstack([f(part, axis=(1, 2)) for part in regions for f in (np.mean, np.std)])

    for ours, theirs in zip(statistics(batch["image"]).T, statistics(expected).T, strict=True):
        # Kolmogorov-Smirnov at a level of 0.00002, with one level of slack for rounding.
        for first, second in ((ours, theirs), (theirs, ours)):
            share_below = (first[:, None] <= first).mean(0) - (second[:, None] <= first + 1).mean(0)
            assert share_below.max() < 2.4 * (2 / count) ** 0.5


class BrighterCrop(v1.CenterCrop):
    def forward(self, image):
        return super().forward(image).point(lambda level: level + 9)


def with_hook(transform):
    transform.register_forward_hook(lambda *arguments: None)
    return transform


def with_method(transform):
    transform.forward = lambda image: image
    return transform


UNMATCHED = {
    "BrighterCrop (your own code)": [BrighterCrop(8)],
    "Lambda (your own code)": [v2.Lambda(lambda image: image)],
    "CenterCrop (your own code)": [with_hook(v1.CenterCrop(8))],
    "RandomCrop (your own code)": [with_method(v1.RandomCrop(8))],
    "AutoAugment (no native op)": [v1.AutoAugment()],
    "Resize (interpolation=lanczos)": [v1.Resize(8, LANCZOS)],
    "Resize (max_size=9)": [v2.Resize(8, max_size=9)],
    "Resize (antialias=False on a tensor)": [v2.ToImage(), v2.Resize(8, antialias=False)],
    "Resize (interpolation=nearest)": [v1.PILToTensor(), v1.Resize(8, NEAREST)],
    "Resize (on a float tensor": [v1.ToTensor(), v1.Resize(8, BICUBIC)],
    "CenterCrop (on a float tensor": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(99)],
    "ColorJitter (on a float tensor": [v1.ToTensor(), v1.ColorJitter(0.4)],
    "RandomCrop (fill=0.5)": [v1.RandomCrop(8, 2, fill=0.5)],
    "RandomCrop (a fill for each type)": [v2.RandomCrop(8, 2, fill={"others": 1})],
    "RandomCrop (padding is not valid": [v1.RandomCrop(8, -2)],
    "RandomCrop (padding_mode=reflect with": [v1.RandomCrop(8, 2, True, 0, "reflect")],
    "RandomRotation (center=(0, 0))": [v2.RandomRotation(9, center=(0, 0))],
    "RandomAffine (interpolation=bicubic)": [v1.RandomAffine(9, interpolation=BICUBIC)],
    "RandAugment (interpolation=bilinear)": [v1.RandAugment(interpolation=BILINEAR)],
    "GaussianBlur (kernel_size=(3, 5))": [v2.GaussianBlur((3, 5))],
    "Grayscale (num_output_channels=1)": [v1.Grayscale()],
    "RandomApply (RandomInvert in it: no native op)": [v1.RandomApply([v1.RandomInvert()])],
    "ToDtype (dtype=torch.float64)": [v2.ToImage(), v2.ToDtype(torch.float64)],
    "RandomVerticalFlip (after RandomErasing)": [
        v1.ToTensor(),
        v1.RandomErasing(),
        v1.RandomVerticalFlip(),
    ],
}


@pytest.mark.parametrize("reason", UNMATCHED)
def test_what_does_not_match_runs_in_python_and_is_reported(reason):
    translation = translate(v1.Compose([v1.RandomHorizontalFlip(), *UNMATCHED[reason]]))
    assert [type(op) for op in translation.ops] == [ops.Decode, ops.RandomHorizontalFlip, ops.Call]
    assert translation.native == ("RandomHorizontalFlip",)
    assert len(translation.in_python) == len(UNMATCHED[reason])
    assert reason in translation.describe()


MIXED = {
    "native tail": (
        [v1.CenterCrop(30), v1.RandomInvert(1), v1.CenterCrop(20), v1.ToTensor()],
        "Native: decoding, CenterCrop, CenterCrop, ToTensor. "
        "In Python: RandomInvert (no native op).",
    ),
    "native tail after a tensor": (
        [v2.ToImage(), v2.CenterCrop(30), v2.Pad(2, (1, 2, 3)), TO_FLOAT],
        "Native: decoding, ToImage, CenterCrop, ToDtype. In Python: Pad (no native op).",
    ),
    "one channel": (
        [v1.CenterCrop(30), v1.Lambda(lambda image: image.convert("L")), v1.ToTensor()],
        "Native: decoding, CenterCrop. In Python: Lambda (your own code), ToTensor.",
    ),
    "after normalizing": (
        [v1.ToTensor(), v1.CenterCrop(30), v1.Normalize(MEAN, STD), torch.flatten],
        "Native: decoding, CenterCrop. In Python: ToTensor, Normalize, flatten (your own code).",
    ),
}


@pytest.mark.slow
def test_native_ops_and_python_together_give_torchvisions_pixels(folder):
    """All cases are fields of one recipe, so that only one private server starts."""
    fields, expected = [], {}
    for name, (transforms, description) in MIXED.items():
        transform = v1.Compose(transforms)
        assert translate(transform).describe() == description
        recipe = presets.from_torchvision(folder, transform, batch_size=4)
        fields.append(Field(name, recipe.fields[0].ops, "image"))
        expected[name] = np.stack([image for image, _ in ImageFolder(folder, transform)])
    # presets.timm uses the same translation for the arguments that have no native op.
    config = {"input_size": 40, "crop_border_pixels": 9, "interpolation": "lanczos"}
    with pytest.warns(FeedlineWarning, match="no native op for interpolation='lanczos'"):
        recipe = presets.timm(folder, batch_size=4, **config)
    fields.append(Field("timm", recipe.fields[0].ops, "image"))
    expected["timm"] = np.stack([x for x, _ in ImageFolder(folder, create_transform(**config))])
    with Loader(recipe.replace(fields=fields)) as loader:
        (batch,) = loader
    for name, images in expected.items():
        np.testing.assert_allclose(batch[name], images, atol=1e-5, strict=True, err_msg=name)


def test_an_argument_of_a_newer_torchvision_is_not_ignored(monkeypatch):
    transform = v1.CenterCrop(8)
    transform.jitter = 2
    monkeypatch.setattr(v1.CenterCrop, "__init__", lambda self, size, jitter=0: None)
    assert translate(transform).in_python == ("CenterCrop (the argument jitter)",)


@pytest.mark.parametrize("transform", [[v1.ToTensor()], v1.ToTensor])
def test_a_list_or_a_class_is_refused(transform):
    with pytest.raises(RecipeError, match="wrap a list in Compose"):
        presets.from_torchvision("photos", transform, batch_size=4)


class OwnJitter(v2.ColorJitter):
    pass


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomCrop(8),
        v1.Compose([TO_FLOAT, v1.RandomVerticalFlip()]),
        torch.nn.Sequential(TO_FLOAT, v2.RandomCrop(8)),
        OwnJitter(1),
    ],
)
def test_a_torchvision_transform_on_whole_batches_warns(transform):
    recipe = presets.imagenet_eval("photos", batch_size=4)
    with pytest.warns(FeedlineWarning, match=r"same crop.*ops\.Call"):
        Loader(recipe, transform=transform)


@pytest.mark.filterwarnings("error")
def test_transforms_that_are_meant_for_batches_or_get_single_samples_do_not_warn():
    recipe = presets.imagenet_eval("photos", batch_size=4)
    Loader(recipe, transform=v2.RandomChoice([v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)]))
    Loader(recipe, transform=v2.Compose([TO_FLOAT, v2.Normalize(MEAN, STD)]))
    Loader(recipe.replace(batch_size=None), transform=v2.RandomCrop(8))
