"""How any stage says that some rows of a batch are bad samples."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from feedline_protocol.errors import SampleError

Result = TypeVar("Result")


class BadRows(Exception):
    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


def each_row(function: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
    """Map over rows. Those for which the function raises SampleError are reported together."""
    results, reasons = [], {}
    for row, values in enumerate(zip(*columns, strict=True)):
        try:
            results.append(function(*values))
        except SampleError as error:
            reasons[row] = str(error)
    if reasons:
        raise BadRows(reasons)
    return results
