"""The preset that does what timm's `create_transform` and `Mixup` do."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np

from feedline._warnings import warn
from feedline.presets._arguments import IMAGENET_MEAN, IMAGENET_STD, ImageType, SourceLike
from feedline.presets._build import (
    color_jitter_op,
    make_recipe,
    mixing_ops,
    resize_for_crop,
    to_tensor,
    training_label,
)
from feedline.presets._options import preset_with
from feedline.presets._torchvision import translate
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import Side, Size
from feedline_protocol.ops.geometry import Colour
from feedline_protocol.ops.images import ImageLayout, PerChannel
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.spec import NonNegative, Positive, PositiveFloat, Probability, Spec

_Alpha = Annotated[float, msgspec.Meta(ge=0)]
_ERASING_VALUES: dict[str, Any] = {"const": 0.0, "rand": "random_colour", "pixel": "random"}

# Arguments that are accepted only with timm's default, so that a script's own dicts can be passed.
_TRANSFORM_DEFAULTS = {
    "re_num_splits": 0,
    "separate": False,
    "tf_preprocessing": False,
    "naflex": False,
    "patchify": False,
}
_MIXUP_DEFAULTS = {"mode": "batch", "cutmix_minmax": None, "correct_lam": True}
_MIXUP_ALIASES = {"mixup": "mixup_alpha", "cutmix": "cutmix_alpha"}


class TimmTransform(Spec, frozen=True):
    """The arguments of `create_transform`, with its defaults."""

    _rules: ClassVar = {
        "train_crop_mode": "must be 'rrc', 'rkrc', 'rkrr' or None",
        "crop_mode": "must be 'center', 'squash', 'border' or None",
    }

    input_size: Side | Annotated[tuple[Side, ...], msgspec.Meta(min_length=2, max_length=3)] = 224
    is_training: bool = False
    no_aug: bool = False
    train_crop_mode: Literal["rrc", "rkrc", "rkrr"] | None = None
    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] | None = None
    hflip: Probability = 0.5
    vflip: Probability = 0.0
    color_jitter: Any = 0.4
    color_jitter_prob: Probability | None = None
    grayscale_prob: Probability | None = 0.0
    gaussian_blur_prob: Probability | None = 0.0
    auto_augment: str | None = None
    interpolation: Literal[
        "bilinear", "bicubic", "nearest", "random", "lanczos", "box", "hamming"
    ] = "bilinear"
    mean: PerChannel = IMAGENET_MEAN
    std: PerChannel = IMAGENET_STD
    re_prob: Probability = 0.0
    re_mode: Literal["const", "rand", "pixel"] = "const"
    re_count: Positive = 1
    crop_pct: PositiveFloat | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None
    crop_border_pixels: NonNegative | None = None
    use_prefetcher: bool = False
    normalize: bool = True

    def check(self) -> None:
        if self.channels not in (1, 3):
            self.refuse("input_size", "must be (channels, height, width) with 1 or 3 channels")
        for name in ("mean", "std"):
            if np.size(getattr(self, name)) not in (1, self.channels):
                self.refuse(name, f"must have one value per channel ({self.channels})")
        if self.interpolation == "random" and not self.is_training:
            self.refuse("interpolation", "must name one filter unless is_training is set")

    @property
    def channels(self) -> Any:
        return 3 if np.size(self.input_size) < 3 else np.ravel(self.input_size)[0].item()

    @property
    def size(self) -> Size:
        return self.input_size if isinstance(self.input_size, int) else self.input_size[-2:]

    @property
    def augments(self) -> bool:
        return self.is_training and not self.no_aug

    @property
    def fill(self) -> Colour:
        """The mean colour, which becomes 0 when it is normalized."""
        levels = np.clip(np.rint(255 * np.ravel(self.mean)), 0, 255).astype(int).tolist()
        return levels[0] if len(levels) == 1 else tuple(levels)


class TimmMixup(Spec, frozen=True):
    """The arguments of `Mixup`. Unlike there, nothing is mixed by default."""

    mixup_alpha: _Alpha = 0.0
    cutmix_alpha: _Alpha = 0.0
    prob: Probability = 1.0
    switch_prob: Probability = 0.5
    label_smoothing: Probability | None = None
    num_classes: Positive | None = None


@preset_with(
    *TimmTransform.__struct_fields__,
    *TimmMixup.__struct_fields__,
    *_MIXUP_ALIASES,
    *_TRANSFORM_DEFAULTS,
    *_MIXUP_DEFAULTS,
)
def timm(
    source: SourceLike,
    *,
    batch_size: int | None,
    is_training: bool = False,
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    exif: bool = False,
    **config: Any,
) -> Recipe:
    """What timm's `create_transform(is_training=is_training, **config)` does, and its `Mixup`.

    `config` takes a model's data config as `timm.data.resolve_model_data_config` returns it, the
    other arguments of `create_transform`, and those of `timm.data.Mixup`. Other keywords go to
    `Recipe`. `dtype`, `layout` and `exif` are as in `imagenet_train`; timm ignores EXIF.

    Batches hold `image` and `label`. With `is_training` they are shuffled, the last short batch is
    dropped and bad samples are replaced.
    """
    _take_defaults(config, _TRANSFORM_DEFAULTS, "Use timm's own loader for it.")
    _take_defaults(config, _MIXUP_DEFAULTS, "Leave the mixing out, and call timm.data.Mixup.")
    for alias, name in _MIXUP_ALIASES.items():
        if alias in config:
            if name in config:
                raise RecipeError(f"presets.timm: {alias} is another name for {name}. Give one.")
            config[name] = config.pop(alias)
    transform = TimmTransform(is_training=is_training, **_take(config, TimmTransform))
    mixup = TimmMixup(**_take(config, TimmMixup))

    if transform.use_prefetcher or not transform.normalize:
        dtype = "uint8"
    steps = [
        ops.Decode(transform.channels, exif=exif),
        *_pixel_ops(transform),
        *to_tensor(transform.mean, transform.std, dtype, layout),
        *_erasing_ops(transform, dtype),
    ]
    mixing, smoothing = [], 0.0
    if is_training:
        mixing = mixing_ops(mixup.mixup_alpha, mixup.cutmix_alpha, mixup.prob, mixup.switch_prob)
        smoothing = 0.1 * bool(mixing) if mixup.label_smoothing is None else mixup.label_smoothing
    image = Field("image", (*steps, *mixing))
    fields = [image, training_label(image, smoothing, mixup.num_classes, None)]
    return make_recipe(source, fields, config, train=is_training, batch_size=batch_size)


def _take(config: dict[str, Any], spec: type[Spec]) -> dict[str, Any]:
    return {name: config.pop(name) for name in spec.__struct_fields__ if name in config}


def _take_defaults(config: dict[str, Any], defaults: dict[str, Any], remedy: str) -> None:
    for name, default in defaults.items():
        if (value := config.pop(name, default)) != default:
            raise RecipeError(f"presets.timm: {name} must be {default!r}, not {value!r}. {remedy}")


def _pixel_ops(config: TimmTransform) -> list[ops.Op]:
    """The ops between decoding and normalizing."""
    if name := _argument_without_op(config):
        from timm.data import create_transform

        warn(
            f"presets.timm has no native op for {name}={getattr(config, name)!r}, so timm's own "
            "transforms run in Python, which is slower."
        )
        mean = np.resize(config.mean, config.channels).tolist()
        arguments = msgspec.structs.asdict(config) | {"normalize": False, "mean": mean}
        transform = create_transform(**arguments)
        del transform.transforms[-1]  # It converts to a tensor.
        return list(translate(transform).ops[1:])
    if config.augments:
        return [*_random_crop_ops(config), *_augment_ops(config)]
    interpolation: Any = "bilinear" if config.interpolation == "random" else config.interpolation
    if config.is_training:
        return [ops.Resize(config.size, interpolation), ops.CenterCrop(config.size)]
    mode = config.crop_mode or "center"
    resize = resize_for_crop(config.size, config.crop_pct or 0.875, interpolation, mode)
    return [resize, ops.CenterCrop(config.size, config.fill if mode == "border" else 0)]


def _argument_without_op(config: TimmTransform) -> str | None:
    lacks_op = {
        "interpolation": config.interpolation in ("lanczos", "box", "hamming"),
        "crop_border_pixels": not config.is_training and config.crop_border_pixels,
        "train_crop_mode": config.augments and config.train_crop_mode not in (None, "rrc"),
        "auto_augment": config.augments and (config.auto_augment or "").startswith("augmix"),
    }
    return next((name for name, lacks in lacks_op.items() if lacks), None)


def _random_crop_ops(config: TimmTransform) -> list[ops.Op]:
    interpolation: Any = config.interpolation
    scale, ratio = config.scale or (0.08, 1.0), config.ratio or (3 / 4, 4 / 3)
    steps: list[ops.Op] = [ops.RandomResizedCrop(config.size, scale, ratio, interpolation)]
    if config.hflip:
        steps.append(ops.RandomHorizontalFlip(config.hflip))
    if config.vflip:
        steps.append(ops.RandomVerticalFlip(config.vflip))
    return steps


def _augment_ops(config: TimmTransform) -> list[ops.Op]:
    steps: list[ops.Op] = []
    policy = config.auto_augment
    if policy:
        interpolation: Any = config.interpolation
        steps.append(ops.TimmAugment(policy, interpolation, config.fill))
    # timm turns the jitter off for every policy but 3-Augment.
    if config.color_jitter and (not policy or "3a" in policy):
        jitter, p = color_jitter_op(config.color_jitter), config.color_jitter_prob
        steps.append(jitter if p is None else ops.RandomApply((jitter,), p))
    if config.grayscale_prob:
        steps.append(ops.RandomGrayscale(config.grayscale_prob))
    if config.gaussian_blur_prob:
        steps.append(ops.RandomApply((ops.GaussianBlur(23),), config.gaussian_blur_prob))
    return steps


def _erasing_ops(config: TimmTransform, dtype: ImageType) -> list[ops.Op]:
    if not (config.augments and config.re_prob):
        return []
    if ops.Cast(dtype).dtype == "uint8":
        warn(
            f"re_prob={config.re_prob} has no effect on uint8 images, as in timm, which erases "
            "after normalizing. Leave out use_prefetcher, normalize and dtype."
        )
        return []
    value = _ERASING_VALUES[config.re_mode]
    return [
        ops.RandomErasing(config.re_prob, (0.02, 1 / 3), (0.3, 1 / 0.3), value, config.re_count)
    ]
