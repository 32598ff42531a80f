"""What worker processes do for a `sources.Dataset`: read samples, and take columns from them."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_protocol import nested
from feedline_protocol.code import WithWorkerStart
from feedline_protocol.errors import SampleError

# The items of a tuple or a list, such as torchvision's (image, label), also have these names.
_POSITIONS = {"image": 0, "label": 1}
_MAX_DEPTH = 4
_MAX_NAMED_ITEMS = 16
_MODES_OF_PLAIN_PIXELS = ("RGB", "L", "I", "F", "I;16", "I;16L", "I;16B")


class ColumnInfo(NamedTuple):
    name: str
    is_nested: bool
    is_listed: bool
    """False for a second name of a value, and for a container whose items are columns."""


class LoadedDataset:
    def __init__(self, dataset: Any, start: Callable[[Any], None] | None) -> None:
        self.dataset, self._start = dataset, start
        self._start_error: Exception | None = None

    def start_worker(self) -> bool:
        """Runs in each new worker. Returns whether the data set may have changed."""
        try:
            if self._start:
                self._start(self.dataset)
        except Exception as error:
            self._start_error = error
        return self._start is not None

    def check_started(self) -> None:
        if self._start_error:
            raise self._start_error

    def sample(self, index: int) -> Any:
        self.check_started()
        return self.dataset[index]


def prepare(loaded: Any, is_factory: bool) -> LoadedDataset:
    if isinstance(loaded, WithWorkerStart):
        return LoadedDataset(loaded.value, loaded.start)
    is_dataset = hasattr(type(loaded), "__getitem__")
    return LoadedDataset(loaded() if is_factory and not is_dataset else loaded, None)


def summarize(loaded: LoadedDataset, _: None) -> tuple[str, int, list[str] | None]:
    """The data set's class name, length and class names."""
    loaded.check_started()
    dataset, kind = loaded.dataset, type(loaded.dataset)
    if not (hasattr(kind, "__getitem__") and hasattr(kind, "__len__")):
        raise SampleError(f"it is a {kind.__qualname__}, which lacks __getitem__ or __len__")
    classes = getattr(dataset, "classes", None)
    are_names = isinstance(classes, list | tuple) and all(
        isinstance(name, str) and name.isprintable() for name in classes
    )
    return kind.__qualname__, len(dataset), list(classes or ()) if are_names else None


def list_columns(loaded: LoadedDataset, index: int) -> list[ColumnInfo]:
    return list(_columns_in(loaded.sample(index), "", is_listed=True))


def read_sample(
    loaded: LoadedDataset, columns: Sequence[tuple[str, bool]], index: int
) -> tuple[Any, ...]:
    """The value of each (name, is nested) column. None for a column that the sample lacks."""
    sample = loaded.sample(index)
    values = []
    for name, is_nested in columns:
        value = sample if name == nested.WHOLE_SAMPLE else _find(sample, name, is_top=True)
        values.append(value if is_nested else _flatten(value, name))
    return tuple(values)


def pack_samples(
    samples: list[Any], allocate: Callable[[int], NDArray[np.uint8]]
) -> tuple[bytes, NDArray[np.uint8], int]:
    """Raises SampleError if a sample cannot be sent."""
    return (*nested.pack(nested.take_apart(samples), allocate), len(samples))


def _items_of(value: Any, *, is_top: bool) -> dict[str, Any]:
    """A container's items by their names. An alias comes before the name that it stands for."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items() if str(key).isprintable()}
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if fields := isinstance(value, tuple) and getattr(value, "_fields", None):
        return dict(zip(fields, value, strict=True))
    if not isinstance(value, tuple | list):
        return {"image": value} if is_top else {}
    aliases = {name: value[at] for name, at in _POSITIONS.items() if is_top and at < len(value)}
    return aliases | {str(at): item for at, item in enumerate(value[:_MAX_NAMED_ITEMS])}


def _columns_in(value: Any, prefix: str, *, is_listed: bool) -> Iterator[ColumnInfo]:
    items = _items_of(value, is_top=not prefix)
    has_aliases = not prefix and isinstance(value, tuple | list) and not hasattr(value, "_fields")
    aliased = set(map(str, _POSITIONS.values())) if has_aliases else set()
    for key, item in items.items():
        is_first_name, is_nested = is_listed and key not in aliased, not _is_flat(item)
        has_columns = is_nested and prefix.count(".") < _MAX_DEPTH
        yield ColumnInfo(prefix + key, is_nested, is_first_name and not is_nested)
        if has_columns:
            yield from _columns_in(item, f"{prefix}{key}.", is_listed=is_first_name)


def _find(value: Any, name: str, *, is_top: bool) -> Any:
    items = _items_of(value, is_top=is_top)
    if name in items:
        return items[name]
    for key, item in items.items():
        if name.startswith(f"{key}."):
            return _find(item, name[len(key) + 1 :], is_top=False)
    return None


def _is_flat(value: Any) -> bool:
    """Whether a value is one that other sources store: an array, text, or a list of texts."""
    if isinstance(value, list | tuple):
        return not hasattr(value, "_fields") and (
            _is_texts(value) or _as_numbers(value) is not None
        )
    return not (isinstance(value, Mapping) or dataclasses.is_dataclass(type(value)))


def _is_texts(values: Sequence[Any]) -> bool:
    return any(all(isinstance(value, kind) for value in values) for kind in (str, bytes))


def _as_numbers(values: Sequence[Any]) -> NDArray[Any] | None:
    """A list of numbers, or a list of such lists that have one length, as an array."""
    first: Any = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not isinstance(first, int | float | np.number | np.bool_):
        return None
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _flatten(value: Any, name: str) -> Any:
    if value is None or isinstance(value, str | bytes | bytearray | memoryview):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not _is_flat(value):
        raise SampleError(f"{name!r} is a nested {type(value).__name__}, unlike in other samples")
    if isinstance(value, list | tuple):
        return list(value) if _is_texts(value) else _as_numbers(value)
    if nested.is_pillow_image(value) and name == "image":
        # A palette's indices are right for a mask, but are not an image's colours.
        value = value if value.mode in _MODES_OF_PLAIN_PIXELS else value.convert("RGB")
    return nested.as_array(np.asarray(value) if isinstance(value, int | float) else value)
