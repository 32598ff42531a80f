"""Splitting a torchvision pipeline into native ops, one `ops.Call`, and native ops again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from feedline.presets._torchvision.matching import (
    ImageState,
    NoMatch,
    flatten,
    is_unmodified,
    match,
)
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError

# These return one RGB image of the type that they are given, whatever their arguments.
_KEEP_TYPE = {
    "AugMix", "AutoAugment", "CenterCrop", "ColorJitter", "ElasticTransform", "GaussianBlur",
    "JPEG", "Pad", "RandAugment", "RandomAdjustSharpness", "RandomAffine", "RandomAutocontrast",
    "RandomChannelPermutation", "RandomCrop", "RandomEqualize", "RandomGrayscale",
    "RandomHorizontalFlip", "RandomInvert", "RandomPerspective", "RandomPhotometricDistort",
    "RandomPosterize", "RandomResize", "RandomResizedCrop", "RandomRotation", "RandomShortestSize",
    "RandomSolarize", "RandomVerticalFlip", "RandomZoomOut", "Resize", "ScaleJitter",
    "TrivialAugmentWide",
}  # fmt: skip
_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}


@dataclass(frozen=True)
class Translation:
    """The ops of an image field that do what a transform does, and which parts became native."""

    ops: tuple[ops.Op, ...]
    native: tuple[str, ...]
    """The names of the transforms that became native ops."""
    in_python: tuple[str, ...]
    """The names of the transforms that run in `ops.Call`, the first with the reason."""

    def describe(self) -> str:
        """One line for the user."""
        text = "Native: " + ", ".join(("decoding", *self.native)) + "."
        return f"{text} In Python: {', '.join(self.in_python)}." if self.in_python else text


@dataclass
class _NativeRun:
    """The longest run of transforms that have native ops, from the start of a list."""

    image: ImageState
    pixel_ops: list[ops.Op] = field(default_factory=list)
    conversions: list[Any] = field(default_factory=list)
    """The transforms that led to `image`. Their native ops must come after all `pixel_ops`."""
    rest: list[Any] = field(default_factory=list)
    reason: str = ""
    """Why the first transform of `rest` has no native op."""


def translate(transform: Callable[[Any], Any] | None) -> Translation:
    """The ops that do to an image file what `ImageFolder(transform=transform)` does."""
    if transform is not None and (isinstance(transform, type) or not callable(transform)):
        raise RecipeError(
            f"transform must be a torchvision transform, a function or None, but is {transform!r}. "
            "Pass an instance such as ToTensor(), and wrap a list in Compose."
        )
    transforms = flatten([] if transform is None else [transform])
    head = _native_run(transforms, ImageState())
    # ImageFolder ignores the EXIF orientation.
    first_ops = (ops.Decode(exif=False), *head.pixel_ops)
    if not head.rest:
        return Translation((*first_ops, *head.image.final_ops()), _names(transforms), ())

    count, tail = _find_native_tail(head)
    unmatched, last_ops = head.rest[:count], []
    called = [*head.conversions, *unmatched]
    if tail is None:
        in_python = called
    else:
        in_python, last_ops = unmatched, [*tail.pixel_ops, *tail.image.final_ops()]
    matched = transforms[: -len(head.rest)] + head.rest[count:]
    native = [each for each in matched if tail or each not in head.conversions]
    names = list(_names(in_python))
    names[-count] += f" ({head.reason})"
    function = _compose(called, to_pillow=tail is not None and head.image.is_tensor)
    call = ops.Call(function, input="pillow")
    return Translation((*first_ops, call, *last_ops), _names(native), tuple(names))


def _native_run(transforms: list[Any], image: ImageState) -> _NativeRun:
    run = _NativeRun(image)
    for index, transform in enumerate(transforms):
        try:
            found = match(transform, run.image)
        except NoMatch as reason:
            run.rest, run.reason = transforms[index:], str(reason)
            break
        if isinstance(found, ImageState):
            run.image = found
            run.conversions.append(transform)
        else:
            run.pixel_ops.append(found)
    return run


def _find_native_tail(head: _NativeRun) -> tuple[int, _NativeRun | None]:
    """How many transforms of `head.rest` must run in Python, and the native ops after them.

    Native ops can follow only transforms that are known to return 8-bit RGB pixels.
    """
    if not (head.image.is_float or head.image.erasing):
        for count, transform in enumerate(head.rest[:-1], 1):
            if not _keeps_type(transform):
                break
            tail = _native_run(head.rest[count:], head.image)
            if not tail.rest:
                return count, tail
    return len(head.rest), None


def _keeps_type(transform: Any) -> bool:
    name = type(transform).__name__ if is_unmodified(transform) else None
    if name in _CONTAINERS:
        return all(map(_keeps_type, transform.transforms))
    return name in _KEEP_TYPE


def _compose(transforms: list[Any], *, to_pillow: bool) -> Any:
    if len(transforms) == 1:
        return transforms[0]
    from torchvision.transforms import Compose, ToPILImage

    return Compose([*transforms, ToPILImage()] if to_pillow else transforms)


def _names(transforms: list[Any]) -> tuple[str, ...]:
    return tuple(getattr(each, "__name__", type(each).__name__) for each in transforms)
