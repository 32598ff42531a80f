"""In a worker: calling the function of an `ops.Call` in the way that its library expects."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_loader.user_code.annotations import (
    Annotations,
    call_albumentations,
    call_plain,
    call_torchvision,
    is_planar,
)
from feedline_loader.user_code.buffers import to_plain
from feedline_protocol.errors import SampleError

_MAY_MAKE_TENSORS = ("ToTensor", "PILToTensor", "ToImage", "Lambda")
_NEEDS_TENSORS = (
    *("Normalize", "ToDtype", "ConvertImageDtype", "RandomErasing"),
    *("LinearTransformation", "GaussianNoise", "ToPILImage"),
)

CallItem = tuple[Any, bool | None, Annotations]
"""A value, whether it is a CHW image (None if it is not an image), and its masks and boxes."""


@dataclass
class Transform:
    function: Callable[..., Any]
    library: str
    """"albumentations", "torchvision", "torchvision v2", "torch", or "" for any other function."""
    input: str
    output: str | None


def prepare_transform(function: Any, input: str, output: str | None) -> Transform:
    if not callable(function):
        raise SampleError(f"it is a {type(function).__name__}, which cannot be called")
    modules = [kind.__module__ + "." for kind in type(function).__mro__]
    prefixes = {
        "albumentations": "albumentations.",
        "torchvision v2": "torchvision.transforms.v2.",
        "torchvision": "torchvision.transforms.",
        "torch": "torch.",
    }
    found = (name for name, start in prefixes.items() if any(m.startswith(start) for m in modules))
    library = next(found, "")
    if input == "auto" and library.startswith("torch"):
        input = "tensor" if library == "torch" or _starts_with_tensor(function) else "auto"
    elif input == "auto":
        input = "numpy"
    return Transform(function, library, input, output)


def run_transform(transform: Transform, item: CallItem) -> CallItem:
    value, planar, annotations = item
    function, library, output = transform.function, transform.library, transform.output
    if isinstance(value, np.ndarray):
        value = _convert_input(value, planar, transform)
    if library == "albumentations":
        result, annotations = call_albumentations(function, value, annotations, output or "image")
    elif annotations and library.startswith("torchvision"):
        if library == "torchvision":
            raise SampleError(
                "torchvision's v1 transforms cannot move masks or boxes with their image; use "
                "torchvision.transforms.v2, or Call(annotations=False) if no pixel is moved"
            )
        result, annotations = call_torchvision(function, value, annotations)
    elif annotations:
        result, annotations = call_plain(function, value, annotations, output or "image")
    else:
        result = _select(function(value), output)
    converted = _convert_result(result)
    if planar is None or np.ndim(converted) < 2:
        return converted, None, annotations
    return converted, is_planar(converted, _is_tensor(result), planar), annotations


def _starts_with_tensor(function: Any) -> bool:
    """Whether a step that needs a tensor comes before any step that may make one."""
    for step in _steps(function):
        name, is_known = type(step).__name__, type(step).__module__.startswith("torchvision.")
        if name in _NEEDS_TENSORS:
            return True
        if name in _MAY_MAKE_TENSORS or not is_known:
            return False
    return False


def _steps(function: Any) -> Iterator[Any]:
    if not isinstance(steps := getattr(function, "transforms", None), Iterable):
        yield function
        return
    for step in steps:
        yield from _steps(step)


def _convert_input(array: NDArray[Any], planar: bool | None, transform: Transform) -> Any:
    kind = transform.input
    if kind == "auto":
        kind = "pillow" if planar is False and array.dtype == np.uint8 else "tensor"
    if kind == "tensor":
        import torch

        is_hwc = planar is False and array.ndim >= 3
        return torch.from_numpy(np.moveaxis(array, -1, -3).copy() if is_hwc else array)
    if planar and (kind == "pillow" or transform.library == "albumentations"):
        array = np.moveaxis(array, -3, -1).copy()
    if kind == "pillow":
        from PIL import Image

        return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    return array


def _select(result: Any, output: str | None) -> Any:
    if not isinstance(result, Mapping):
        if output is not None:
            raise SampleError(
                f"Call has output={output!r}, but its function returned a "
                f"{type(result).__name__}, not a dict"
            )
        return result
    if output not in result:
        raise SampleError(
            f"the function returned a dict with the keys {list(result)}; "
            "name the one to keep with Call(output=...)"
        )
    return result[output]


def _convert_result(result: Any) -> Any:
    """An array, text, bytes, or a list of texts: what a field's row can be."""
    if result is None:
        raise SampleError("the function returned None; it must return the new value")
    if isinstance(result, list | tuple):
        parts = list(map(_convert_result, result))
        if parts and all(isinstance(part, str | bytes) for part in parts):
            return parts
        if len(set(map(np.shape, parts))) > 1 or not all(isinstance(p, np.ndarray) for p in parts):
            raise SampleError(
                f"the function returned a {type(result).__name__} whose items differ in shape or "
                "kind, and a field holds one array; use a field for each item"
            )
        has_floats = any(type(item) is float for item in result)
        return np.array(parts, np.float32 if has_floats else None if parts else np.int64)
    if type(result) is float:
        return np.array(result, np.float32)
    if isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "biuf":
        return np.asarray(result, result.dtype.newbyteorder("="))
    if isinstance(result, np.ndarray) and result.dtype.kind in "US":
        return result.tolist()
    if isinstance(result, int):
        return np.array(result, bool if isinstance(result, bool) else np.int64)
    plain = to_plain(result)
    if isinstance(plain, str | bytes):
        return plain
    if isinstance(plain, np.ndarray) and plain.dtype.kind not in "biufUS":
        raise SampleError(f"the function returned {plain.dtype} values, which no field can hold")
    # Like Decode(channels=1), a grey Pillow image gets a channel axis.
    is_grey_image = hasattr(result, "getbands") and np.ndim(plain) == 2
    return _convert_result(plain[..., None] if is_grey_image else plain)


def _is_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_tensor, value))
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)
