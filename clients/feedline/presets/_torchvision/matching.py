"""Finding the native ops that do what one torchvision transform does.

Transforms are recognized by their class's module and name, so torchvision is never imported to
look at them. A matcher takes the arguments of the transform's constructor, by name. A transform
with an argument that its matcher lacks, as a newer torchvision may add, is not matched.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.geometry import Colour


class NoMatch(Exception):
    """No native op does what the transform does. The message says why."""


@dataclass(frozen=True)
class ImageState:
    """What torchvision would pass from one transform to the next: at first, an RGB Pillow image."""

    is_tensor: bool = False
    is_float: bool = False
    normalizations: tuple[ops.Normalize, ...] = ()
    erasing: ops.RandomErasing | None = None

    def final_ops(self) -> list[ops.Op]:
        """The ops that turn native pixels into this state."""
        found: list[ops.Op] = [*self.normalizations]
        if self.is_tensor:
            found.append(ops.Layout("CHW"))
        if self.is_float:
            found.append(ops.Cast("float32"))
        return [*found, self.erasing] if self.erasing else found


Match = ops.Op | ImageState
"""An op on pixels, or the new state after a transform that converts, normalizes or erases."""
Matcher = Callable[..., Match]

_SCALE_TO_ONE = ops.Normalize()
_MATCHERS: dict[str, Matcher] = {}


def is_torchvision(kind: type) -> bool:
    """Whether this is one of torchvision's own transform classes. A user's subclass is not."""
    return kind.__module__.startswith("torchvision.transforms.")


def is_unmodified(transform: object) -> bool:
    """Whether this is a torchvision transform that has no replaced method and no hook."""
    if not is_torchvision(type(transform)):
        return False
    own = vars(transform)
    has_hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return not has_hooks and not any(callable(getattr(type(transform), n, None)) for n in own)


def flatten(transforms: Iterable[Any]) -> list[Any]:
    """The transforms in order, with each `Compose` and each model's preset taken apart."""
    flat = []
    for transform in transforms:
        name = type(transform).__name__ if is_unmodified(transform) else None
        if name == "Compose":
            flat += flatten(transform.transforms)
        elif name == "ImageClassification":
            flat += _steps_of_weights_preset(transform)
        else:
            flat.append(transform)
    return flat


def _steps_of_weights_preset(preset: Any) -> list[Any]:
    """What `weights.transforms()` of a classification model does."""
    import torch
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    return [
        v1.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias),
        v1.CenterCrop(preset.crop_size),
        v2.ToImage(),
        v1.ConvertImageDtype(torch.float32),
        v1.Normalize(preset.mean, preset.std),
    ]


def match(transform: Any, image: ImageState) -> Match:
    """The native form of a transform that is given `image`. Raises NoMatch."""
    name = type(transform).__name__
    _require(is_unmodified(transform) and name != "Lambda", "your own code")
    _require(name in _MATCHERS, "no native op")
    matcher = _MATCHERS[name]
    constructor = inspect.signature(type(transform)).parameters.values()
    names = [p.name for p in constructor if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    known = inspect.signature(matcher).parameters
    for argument in names:
        _require(argument in known and hasattr(transform, argument), f"the argument {argument}")
    arguments = {argument: getattr(transform, argument) for argument in names}
    if name == "RandomCrop" and ".v2." in type(transform).__module__ and transform.padding:
        left, right, top, bottom = transform.padding  # v2 stores the sides in another order.
        arguments["padding"] = (left, top, right, bottom)
    try:
        found = matcher(image, **arguments)
    except RecipeError as error:
        raise NoMatch(str(error).removeprefix(f"{name}: ")) from None
    _require(image.erasing is None or found == image, "after RandomErasing")
    if image.is_float and not isinstance(found, ImageState):
        _require(_suits_floats(found, image), "on a float tensor; move it before the conversion")
    return found


def _suits_floats(op: ops.Op, image: ImageState) -> bool:
    """Whether the op may run before the conversion to floats instead of after it."""
    if isinstance(op, ops.Resize | ops.RandomResize | ops.RandomResizedCrop):
        return op.interpolation != "bicubic"  # It overshoots, and only integers are clipped.
    pads_with_black = isinstance(op, ops.CenterCrop) or (
        isinstance(op, ops.RandomCrop) and op.fill == 0
    )
    if pads_with_black:
        return not any(np.any(each.mean) for each in image.normalizations)
    return isinstance(op, ops.RandomHorizontalFlip | ops.RandomVerticalFlip)


def _matches(*names: str) -> Callable[[Matcher], Matcher]:
    """Register a matcher for the v1 and v2 transforms of these names."""

    def register(matcher: Matcher) -> Matcher:
        _MATCHERS.update(dict.fromkeys(names, matcher))
        return matcher

    return register


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NoMatch(reason)


def _mode_name(interpolation: Any) -> str:
    """The name of an InterpolationMode, which v2 also takes as text or as Pillow's number."""
    if isinstance(interpolation, int):
        return {0: "nearest", 2: "bilinear", 3: "bicubic"}.get(interpolation, str(interpolation))
    return str(getattr(interpolation, "value", interpolation))


def _resize_filter(image: ImageState, interpolation: Any, antialias: Any) -> Any:
    mode = _mode_name(interpolation)
    # On a tensor, "nearest" picks other pixels than it does in Pillow.
    if mode == "nearest-exact" or (mode == "nearest" and not image.is_tensor):
        return "nearest"
    _require(mode in ("bilinear", "bicubic"), f"interpolation={mode}")
    # Pillow always antialiases.
    _require(antialias is True or not image.is_tensor, f"antialias={antialias} on a tensor")
    return mode


def _warp_filter(image: ImageState, interpolation: Any, fill: Any) -> Any:
    mode = _mode_name(interpolation)
    # Bilinear warps treat the image's edge in different ways. The native op blends it into the
    # fill once, as torchvision does only for a tensor that is given no fill.
    is_same_blend = mode == "bilinear" and image.is_tensor and fill is None
    _require(mode == "nearest" or is_same_blend, f"interpolation={mode}")
    return mode


def _fill_colour(fill: Any) -> Colour:
    _require(not isinstance(fill, dict), "a fill for each type")
    values = np.ravel(0 if fill is None else fill).tolist()
    _require(len(values) in (1, 3) and set(values) <= set(range(256)), f"fill={fill}")
    return int(values[0]) if len(set(values)) == 1 else tuple(map(int, values))


def _size(size: Any) -> Any:
    sides = np.ravel(size).tolist()
    return sides[0] if len(sides) == 1 else tuple(sides)


@_matches("Resize")
def _resize(
    image: ImageState, size: Any, interpolation: Any, max_size: Any, antialias: Any
) -> Match:
    mode = _resize_filter(image, interpolation, antialias)
    if size is None:
        return ops.Resize(max_size, mode, side="longer")
    _require(max_size is None, f"max_size={max_size}")
    return ops.Resize(_size(size), mode)


@_matches("RandomResize")
def _random_resize(
    image: ImageState, min_size: Any, max_size: Any, interpolation: Any, antialias: Any
) -> Match:
    return ops.RandomResize(min_size, max_size, _resize_filter(image, interpolation, antialias))


@_matches("RandomResizedCrop")
def _random_resized_crop(
    image: ImageState, size: Any, scale: Any, ratio: Any, interpolation: Any, antialias: Any
) -> Match:
    mode = _resize_filter(image, interpolation, antialias)
    return ops.RandomResizedCrop(_size(size), scale, ratio, mode)


@_matches("CenterCrop")
def _center_crop(image: ImageState, size: Any) -> Match:
    return ops.CenterCrop(_size(size))


@_matches("RandomCrop")
def _random_crop(
    image: ImageState, size: Any, padding: Any, pad_if_needed: Any, fill: Any, padding_mode: Any
) -> Match:
    # v1 would mirror the first padding into the second.
    pads_twice = padding and pad_if_needed and padding_mode in ("reflect", "symmetric")
    _require(not pads_twice, f"padding_mode={padding_mode} with both padding and pad_if_needed")
    return ops.RandomCrop(
        _size(size), padding or 0, pad_if_needed, _fill_colour(fill), padding_mode
    )


@_matches("RandomHorizontalFlip")
def _horizontal_flip(image: ImageState, p: Any) -> Match:
    return ops.RandomHorizontalFlip(p)


@_matches("RandomVerticalFlip")
def _vertical_flip(image: ImageState, p: Any) -> Match:
    return ops.RandomVerticalFlip(p)


@_matches("RandomRotation")
def _rotation(
    image: ImageState, degrees: Any, interpolation: Any, expand: Any, center: Any, fill: Any
) -> Match:
    _require(center is None, f"center={center}")
    mode = _warp_filter(image, interpolation, fill)
    return ops.RandomRotation(degrees, mode, expand, _fill_colour(fill))


@_matches("RandomAffine")
def _affine(
    image: ImageState,
    degrees: Any,
    translate: Any,
    scale: Any,
    shear: Any,
    interpolation: Any,
    fill: Any,
    center: Any,
) -> Match:
    _require(center is None, f"center={center}")
    shear_x, shear_y = (shear[:2], shear[2:] or 0) if shear else (0, 0)
    mode, colour = _warp_filter(image, interpolation, fill), _fill_colour(fill)
    return ops.RandomAffine(
        degrees, translate or (0, 0), scale or (1, 1), shear_x, shear_y, mode, colour
    )


@_matches("ColorJitter")
def _color_jitter(
    image: ImageState, brightness: Any, contrast: Any, saturation: Any, hue: Any
) -> Match:
    return ops.ColorJitter(brightness or 0.0, contrast or 0.0, saturation or 0.0, hue or 0.0)


@_matches("RandomGrayscale")
def _random_grayscale(image: ImageState, p: Any) -> Match:
    return ops.RandomGrayscale(p)


@_matches("Grayscale")
def _grayscale(image: ImageState, num_output_channels: Any) -> Match:
    _require(num_output_channels == 3, f"num_output_channels={num_output_channels}")
    return ops.RandomGrayscale(1.0)


@_matches("GaussianBlur")
def _blur(image: ImageState, kernel_size: Any, sigma: Any) -> Match:
    _require(len(set(kernel_size)) == 1, f"kernel_size={kernel_size}")
    return ops.GaussianBlur(kernel_size[0], sigma)


@_matches("RandomSolarize")
def _solarize(image: ImageState, threshold: Any, p: Any) -> Match:
    return ops.RandomSolarize(threshold, p)


@_matches("RandAugment")
def _rand_augment(
    image: ImageState,
    num_ops: Any,
    magnitude: Any,
    num_magnitude_bins: Any,
    interpolation: Any,
    fill: Any,
) -> Match:
    mode = _warp_filter(image, interpolation, fill)
    return ops.RandAugment(num_ops, magnitude, num_magnitude_bins, mode, _fill_colour(fill))


@_matches("TrivialAugmentWide")
def _trivial_augment(
    image: ImageState, num_magnitude_bins: Any, interpolation: Any, fill: Any
) -> Match:
    mode = _warp_filter(image, interpolation, fill)
    return ops.TrivialAugmentWide(num_magnitude_bins, mode, _fill_colour(fill))


@_matches("RandomApply")
def _random_apply(image: ImageState, transforms: Any, p: Any) -> Match:
    inner = []
    for transform in flatten(transforms):
        try:
            found = match(transform, image)
        except NoMatch as reason:
            raise NoMatch(f"{type(transform).__name__} in it: {reason}") from None
        if isinstance(found, ImageState):
            raise NoMatch(f"{type(transform).__name__} in it")
        inner.append(found)
    return ops.RandomApply(tuple(inner), p)


@_matches("RGB", "ToPureTensor")
def _no_change(image: ImageState) -> Match:
    return image


@_matches("ToImage")
def _to_image(image: ImageState) -> Match:
    return replace(image, is_tensor=True)


@_matches("PILToTensor")
def _pil_to_tensor(image: ImageState) -> Match:
    _require(not image.is_tensor, "on a tensor")
    return ImageState(is_tensor=True)


@_matches("ToTensor")
def _to_tensor(image: ImageState) -> Match:
    import torch

    _require(not image.is_tensor, "on a tensor")
    return _to_dtype(ImageState(is_tensor=True), torch.get_default_dtype())


@_matches("ToDtype", "ConvertImageDtype")
def _to_dtype(image: ImageState, dtype: Any, scale: Any = True) -> Match:
    _require(image.is_tensor, "on a Pillow image")
    if str(dtype) == ("torch.float32" if image.is_float else "torch.uint8"):
        return image
    _require(str(dtype) == "torch.float32", f"dtype={dtype}")
    return replace(image, is_float=True, normalizations=(_SCALE_TO_ONE,) if scale else ())


def _check_per_channel(name: str, values: Any) -> None:
    _require(isinstance(values, float) or len(values) in (1, 3), f"{name} is not for 3 channels")


@_matches("Normalize")
def _normalize(image: ImageState, mean: Any, std: Any, inplace: Any) -> Match:
    _require(image.is_float, "not on a float tensor")
    if image.normalizations == (_SCALE_TO_ONE,):
        steps: tuple[ops.Normalize, ...] = (ops.Normalize(mean, std),)
    else:
        steps = (*image.normalizations, ops.Normalize(mean, std, max_value=1))
    _check_per_channel("mean", steps[-1].mean)
    _check_per_channel("std", steps[-1].std)
    return replace(image, normalizations=steps)


@_matches("RandomErasing")
def _erasing(image: ImageState, p: Any, scale: Any, ratio: Any, value: Any, inplace: Any) -> Match:
    _require(image.erasing is None, "after RandomErasing")
    op = ops.RandomErasing(p, scale, ratio, "random" if value is None else value)
    if op.value != "random":
        _check_per_channel("value", op.value)
    fits = image.is_float or set(np.ravel(op.value).tolist()) <= set(range(256))
    _require(fits, f"value={op.value} on integers")
    return replace(image, erasing=op)
