"""One step's samples."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.keyed import Ids


class Batch(Mapping[str, Any]):
    """A mapping of field names to values. All of them, `ids` and `names` share their rows.

    It stays valid and writable for as long as it is kept.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        ids: Ids | None = None,
        names: list[str] | None = None,
        mask: NDArray[np.bool_] | None = None,
        epoch: int = 0,
    ) -> None:
        # Frameworks rebuild a mapping from its items alone when they move it to a device.
        self._fields = dict(fields)
        self.ids: Any = ids
        """Positions in the source's own order."""
        self.names: Any = names
        """Paths relative to the source, or `shard#record`."""
        self.mask: Any = mask
        """False for the rows that only fill the batch up."""
        self.epoch = epoch

    def __getitem__(self, name: str) -> Any:
        try:
            return self._fields[name]
        except KeyError:
            raise KeyError(f"no field {name!r}; the batch has {list(self._fields)}") from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def with_fields(self, fields: Mapping[str, Any]) -> "Batch":
        return Batch(fields, self.ids, self.names, self.mask, self.epoch)

    def __repr__(self) -> str:
        lines = [f"  {name}: {_summary(value)}" for name, value in self.items()]
        lines += [f"  .ids: {_summary(self.ids)}", f"  .names: {_summary(self.names)}"]
        what = f"Batch of {len(self.ids)}" if np.ndim(self.ids) else "Sample"
        return "\n".join([f"{what} from epoch {self.epoch}", *lines])


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


def _summary(value: Any) -> str:
    if hasattr(value, "shape"):
        kind = f"{value.dtype} {tuple(value.shape)}"
        if len(value.shape) <= 1:
            return f"{kind} {_brief.repr(value.tolist())}"
        return kind if 0 in value.shape else f"{kind} from {_range(value)}"
    if isinstance(value, list) and value and hasattr(value[0], "shape"):
        return f"{value[0].dtype}, ragged {_brief.repr([tuple(row.shape) for row in value])}"
    return _brief.repr(value)


def _range(values: Any) -> str:
    return f"{float(values.min()):.4g} to {float(values.max()):.4g}"
