"""Noticing masks whose objects are all drawn in the value that training ignores."""

from typing import Any

from numpy.typing import NDArray

from feedline_protocol.ops import Mask


class MaskValues:
    """Watches the stored masks of a data set."""

    def __init__(self, op: Mask) -> None:
        self._op = op
        self._has_ignored = False
        # With `relabel`, the user has said what the values mean.
        self._has_classes = bool(op.relabel) or op.ignore == 0

    def add(self, mask: NDArray[Any]) -> None:
        if not self._has_classes:
            is_ignored = mask == self._op.ignore
            if is_ignored.any():
                self._has_ignored = True
            if mask[~is_ignored].any():
                self._has_classes = True

    def warnings(self) -> list[str]:
        if self._has_classes or not self._has_ignored:
            return []
        ignore = self._op.ignore
        return [
            f"The masks hold only 0 and {ignore}, and {ignore} is the `ignore` value, so training "
            f"would ignore every object. Pass relabel={{{ignore}: 1}} to presets.segmentation, or "
            f"relabel=[({ignore}, 1)] to ops.Mask"
        ]
