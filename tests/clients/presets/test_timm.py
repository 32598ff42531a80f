"""`presets.timm`, compared with timm's own transforms."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy.stats import ks_2samp
from timm.data import ImageDataset, Mixup, create_transform, resolve_data_config
from timm.models import get_pretrained_cfg

from feedline import FeedlineWarning, Loader, Recipe, RecipeError, ops, presets, sources
from support.batches import fingerprints
from support.images import picture

SIZES = [(375, 500), (500, 333), (97, 301), (256, 256)]
DEIT = {
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "interpolation": "random",
    "re_prob": 0.25,
    "re_mode": "pixel",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four JPEGs in two classes, with an EXIF orientation, which timm ignores."""
    root = tmp_path_factory.mktemp("timm")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for index, size in enumerate(SIZES):
        (root / str(index // 2)).mkdir(exist_ok=True)
        picture(index, *size).save(root / f"{index // 2}/{index}.jpg", exif=exif)
    return root


def config_of(model):
    return resolve_data_config(pretrained_cfg=get_pretrained_cfg(model).to_dict())


def assert_close_to_timm(recipe, server, folder, config):
    mode = "L" if np.size(config.get("mean", 3 * [0])) == 1 else "RGB"
    dataset = ImageDataset(str(folder), transform=create_transform(**config), input_img_mode=mode)
    images, labels = zip(*(dataset[index] for index in range(len(SIZES))), strict=True)
    with Loader(recipe, server) as loader:
        (batch,) = loader
    expected = torch.stack(images).numpy()
    assert batch["label"].tolist() == list(labels)
    assert (batch["image"].dtype, batch["image"].shape) == (expected.dtype, expected.shape)
    difference = np.abs(batch["image"].astype(float) - expected)
    if expected.dtype != np.uint8:
        difference *= 255 * np.reshape(config.get("std", presets.IMAGENET_STD), (-1, 1, 1))
    assert difference.mean(axis=(1, 2, 3)).max() <= 0.5


MODELS = [
    "resnet50.a1_in1k",
    "resnet50.tv_in1k",
    "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "convnext_tiny.in12k_ft_in1k_384",
    "eva02_base_patch14_448.mim_in22k_ft_in1k",
]
CONFIGS = {
    "border": {"input_size": (3, 64, 64), "crop_mode": "border", "interpolation": "bicubic"},
    "wide border": {"input_size": (48, 81), "crop_mode": "border", "crop_pct": 1.0},
    "wide": {"input_size": [3, 48, 81], "crop_pct": 0.9},
    "squash": {"input_size": (3, 81, 48), "crop_mode": "squash", "crop_pct": 0.95},
    "beyond the image": {"input_size": 64, "crop_pct": 1.15},
    "grey": {"input_size": (1, 40, 40), "mean": (0.4,), "std": (0.3,), "crop_mode": "border"},
    "uint8": {"input_size": 40, "use_prefetcher": True},
    "no_aug": {"input_size": 40, "is_training": True, "no_aug": True, "interpolation": "random"},
    "no_aug tuple": {"input_size": (3, 40, 40), "is_training": True, "no_aug": True, "re_prob": 1},
}


@pytest.mark.parametrize("name", [*MODELS, *CONFIGS])
def test_evaluation_gives_timms_pixels(any_server, folder, name):
    config = CONFIGS.get(name) or config_of(name)
    recipe = presets.timm(folder, batch_size=4, shuffle=False, **config)
    assert not recipe.fields[0].has(ops.Call)
    assert_close_to_timm(recipe, any_server, folder, config)


@pytest.mark.parametrize("size", [224, (48, 81)])
def test_imagenet_eval_takes_timms_crop_pct(server, folder, size):
    recipe = presets.imagenet_eval(folder, batch_size=4, size=size, crop_pct=0.95, exif=False)
    assert_close_to_timm(recipe, server, folder, {"input_size": size, "crop_pct": 0.95})


@pytest.mark.parametrize("config", [{"auto_augment": "augmix-m5"}, {"train_crop_mode": "rkrr"}])
def test_erasing_and_mixing_stay_native_after_timms_own_code(config):
    with pytest.warns(FeedlineWarning, match=f"no native op for {next(iter(config))}"):
        recipe = presets.timm("x", batch_size=4, is_training=True, re_prob=0.2, mixup=1, **config)
    kinds = [type(op).__name__ for op in recipe.fields[0].ops]
    assert kinds == ["Decode", "Call", "Normalize", "Layout", "Cast", "RandomErasing", "MixUp"]


TRAINING = {
    "default": {},
    "deit": DEIT,
    "3a": {"auto_augment": "3a", "color_jitter": 0.3, "interpolation": "bicubic"},
    "v0": {"auto_augment": "v0", "mean": (0.9, 0.1, 0.5), "scale": (0.5, 1), "ratio": (1, 2)},
    "clip": {"color_jitter": (0.3, 0.5, 0.3, 0.1), "color_jitter_prob": 0.5, "grayscale_prob": 0.3},
    "blur": {"color_jitter": None, "gaussian_blur_prob": 0.7, "hflip": 0.1, "vflip": 0.8},
    "erase": {"color_jitter": 0, "scale": (1, 1), "re_prob": 0.9, "re_count": 3},
    "erase with a colour": {"color_jitter": 0, "re_prob": 0.9, "re_mode": "rand"},
}


@pytest.mark.parametrize("name", TRAINING)
def test_training_images_have_timms_distributions(server, tmp_path, name):
    config, count = {"input_size": 24, "is_training": True, **TRAINING[name]}, 350
    y, x = np.mgrid[:40, :40]
    pixels = np.dstack([6 * y, 5 * x, 40 + 150 * ((x // 3 + y // 3) % 2)])
    (image := Image.fromarray(pixels.astype(np.uint8))).save(tmp_path / "image.png")
    source = sources.Items([tmp_path / "image.png"] * count)
    with Loader(presets.timm(source, batch_size=count, **config), server) as loader:
        (batch,) = loader
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    transform = create_transform(**config)
    expected = np.stack([transform(image) for _ in range(count)])

    def statistics(images):
        parts = (images, images[:, :, :6], images[..., :6], np.diff(images), images == 0)
        return np.hstack([f(part, axis=(2, 3)) for part in parts for f in (np.mean, np.std)]).T

    for ours, theirs in zip(statistics(batch["image"]), statistics(expected), strict=True):
        assert ks_2samp(ours.round(2), theirs.round(2), method="asymp").pvalue > 1e-5


def test_mixing_has_timms_distribution(server, tmp_path):
    arguments = {"mixup_alpha": 0.4, "cutmix_alpha": 1.0, "prob": 0.8, "switch_prob": 0.3}
    arguments |= {"mode": "batch", "cutmix_minmax": None, "num_classes": 2}
    paths, count = [tmp_path / "black.png", tmp_path / "white.png"], 200
    for path, level in zip(paths, (0, 255), strict=True):
        Image.new("RGB", (16, 16), (level,) * 3).save(path)
    config = {"input_size": 16, "color_jitter": None, "mean": 0, "std": 1, "shuffle": False}
    source = sources.Items(paths * count, [0, 1] * count)
    recipe = presets.timm(source, batch_size=2, is_training=True, **config, **arguments)
    with Loader(recipe, server) as loader:
        ours = [(batch["image"][0].copy(), batch["label"][0].copy()) for batch in loader]
    np.random.seed(0)
    mixup, labels = Mixup(**arguments), torch.tensor([0, 1])
    images = labels[:, None, None, None] * torch.ones(3, 16, 16)
    theirs = [[each[0].numpy() for each in mixup(images.clone(), labels)] for _ in range(count)]

    for image, label in ours:  # Mixup smooths by 0.1 unless it is told otherwise.
        assert label[1] == pytest.approx(0.05 + 0.9 * image.mean(), abs=1e-5)
    for statistic in (np.mean, np.std):
        sides = [np.round([statistic(image) for image, _ in side], 4) for side in (ours, theirs)]
        assert ks_2samp(*sides, method="asymp").pvalue > 1e-3


def test_training_gives_the_same_bytes_at_any_batch_size(photos, any_server):
    recipe = presets.timm(photos, batch_size=24, is_training=True, input_size=32, **DEIT)
    assert Recipe.from_toml(recipe.to_toml()) == recipe

    def at(batch_size):
        with Loader(recipe.replace(batch_size=batch_size), any_server) as loader:
            return fingerprints(loader)

    assert at(24) == at(3)


def test_one_config_serves_training_and_evaluation():
    config = config_of(MODELS[0])
    plain = presets.timm("x", batch_size=4, **config)
    extras = {"auto_augment": "v0", "re_prob": 0.5, "mixup": 0.8, "label_smoothing": 0.1}
    assert presets.timm("x", batch_size=4, **config, **extras) == plain
    training = presets.timm("x", batch_size=4, is_training=True, seed=3, **config, **extras)
    assert (training.shuffle, training.last_batch, training.seed) == (True, "drop", 3)


def test_erasing_that_timm_would_leave_to_its_prefetcher_is_not_dropped_silently():
    with pytest.warns(FeedlineWarning, match="re_prob=0.5 has no effect"):
        presets.timm("x", batch_size=4, is_training=True, re_prob=0.5, use_prefetcher=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"crop_mode": "centre"}, "crop_mode must be 'center', .*'centre'"),
        ({"crop_pct": 87.5}, "crop_pct must be a fraction"),
        ({"crop_pcnt": 0.9}, "Did you mean 'crop_pct'"),
        ({"input_size": (224, 224, 3)}, r"\(channels, height, width\)"),
        ({"input_size": (1, 28, 28)}, "mean must have one value per channel"),
        ({"interpolation": "random"}, "unless is_training"),
        ({"mode": "elem"}, "mode must be 'batch'.*timm.data.Mixup"),
        ({"naflex": True}, "naflex must be False"),
        ({"mixup": 1, "mixup_alpha": 1}, "another name"),
        ({"is_training": True, "color_jitter": (0.4, 0.4)}, "color_jitter must be one number"),
    ],
)
def test_a_wrong_argument_is_refused(config, message):
    with pytest.raises(RecipeError, match=message):
        presets.timm("x", batch_size=4, **config)


def test_imagenet_train_takes_flip_and_color_jitter():
    def middle_ops(**options):
        return presets.imagenet_train("x", batch_size=4, **options).fields[0].ops[2:-3]

    assert middle_ops() == middle_ops(flip=1) == (ops.RandomHorizontalFlip(0.5),)
    assert middle_ops(flip=0.2) == (ops.RandomHorizontalFlip(0.2),)
    assert middle_ops(flip=False, color_jitter=0.4) == (ops.ColorJitter(0.4, 0.4, 0.4),)
    assert middle_ops(flip=0, color_jitter=[1, 0, 0, 0.1]) == (ops.ColorJitter(1, hue=0.1),)


def test_resize_and_crop_pct_exclude_each_other():
    with pytest.raises(RecipeError, match="Give only one"):
        presets.imagenet_eval("x", batch_size=4, resize=232, crop_pct=0.9)


def test_the_example_trains_and_evaluates(photos, server, capsys):
    flags = ["--model=test_resnet", "--size=32", "--batch-size=8", "--epochs=2"]
    example = runpy.run_path(Path(__file__).parents[3] / "examples/train_timm.py")
    example["main"]([str(photos), str(photos), f"--server={server}", *flags])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[:2] for line in lines] == [["epoch", "0"], ["epoch", "1"]]
    assert all(0 < float(line[3]) < 5 and line[-1] == "24" for line in lines)
