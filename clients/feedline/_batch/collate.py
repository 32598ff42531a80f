"""Turning a server's reply into the batch that the trainer asked for."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._batch.batch import Batch
from feedline._batch.nested import map_arrays, stack_samples, to_samples
from feedline._preview.legend import Legend
from feedline._sampling.schedule import Step
from feedline._transport.shared_memory import MappedSlot
from feedline._transport.unpacking import ReceivedBatch
from feedline_protocol.columns import aligned_copy, aligned_empty, stack_rows
from feedline_protocol.edits import Finisher
from feedline_protocol.errors import BatchError, RecipeError
from feedline_protocol.messages import FieldSpec
from feedline_protocol.nested import NESTED_DTYPE, gather, is_nested
from feedline_protocol.recipe import Recipe

Output = str | Sequence["Output"] | Set[str] | Mapping[str, "Output"]
"""Field names in the structure that the trainer wants. A set stands for a dict of those fields."""

Upload = Callable[[Any, Sequence[MappedSlot]], Any]
"""Moves a batch to a device. It is also given the batch's slots, which it may pin."""

ROW_ATTRIBUTES = ("ids", "names", "mask")
_ARRAYS = (np.ndarray, np.generic)
SKIPPED = object()
"""Returned in place of a sample that was skipped, when samples are delivered one at a time."""


@dataclass(frozen=True)
class CompactImages:
    """Images that an adapter will finish on its device."""

    pixels: Any
    finisher: Finisher
    kept_rows: Any = None
    """The indices of the rows to deliver, if some are skipped. Mixing needs the others first."""


def map_output(output: Output, value_of: Callable[[str], Any]) -> Any:
    """Build the structure of `output`, with each field name replaced by `value_of(name)`."""
    if isinstance(output, str):
        return value_of(output)
    if isinstance(output, Mapping):
        return {key: map_output(part, value_of) for key, part in output.items()}
    if isinstance(output, Set):
        return {name: value_of(name) for name in sorted(output)}
    return tuple(map_output(part, value_of) for part in output)


@dataclass(frozen=True)
class Collator:
    """Applies a loader's options to a reply: skipping, stacking, conversion and user functions."""

    recipe: Recipe
    specs: Mapping[str, FieldSpec]
    legend: Legend
    to_tensor: Callable[[Any], Any]
    output: Output | None
    keep_shapes: bool
    unbatched: bool
    collate_fn: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    upload: Upload | None = None

    def __post_init__(self) -> None:
        if self.output is not None:
            map_output(self.output, self._check_name)

    @property
    def is_slow(self) -> bool:
        """Whether collating runs user code or an upload, and so should run on its own thread."""
        return bool(self.collate_fn or self.transform or self.upload)

    def __call__(self, step: Step, reply: ReceivedBatch) -> Any:
        has_user_code = bool(self.collate_fn or self.transform)
        is_unstacked = any(isinstance(reply.columns[name], list) for name in reply.compact)
        if self.unbatched or has_user_code or is_unstacked or not self.upload:
            reply = reply.finished()
        batch = self._collate(step, reply)
        if self.transform and batch is not SKIPPED:
            batch = self.transform(batch)
        if self.upload and batch is not SKIPPED:
            # Slots that user code sees must stay unpinned. Otherwise a non-blocking copy that the
            # code starts could still be reading a slot when the server reuses it.
            # A single sample has been copied out of its slot.
            batch = self.upload(batch, () if has_user_code or self.unbatched else reply.slots)
        return batch

    def _collate(self, step: Step, reply: ReceivedBatch) -> Any:
        batch = self._unstacked_batch(step, reply)
        self._rebuild_nested(batch)
        if self.unbatched:
            if not (len(batch.ids) and batch.mask[0]) and self.recipe.last_batch != "pad":
                return SKIPPED
            sample = _sample_at(batch, 0)
            # A sample that the trainer keeps must not hold on to the memory of its whole group.
            sample = self._to_output(sample.with_fields({k: _copy(v) for k, v in sample.items()}))
            return self._call_collate_fn(sample) if self.collate_fn else sample
        if self.collate_fn:
            rows = range(len(batch.ids))
            return self._call_collate_fn([self._to_output(_sample_at(batch, row)) for row in rows])
        fields = batch._columns
        for name, column in fields.items():
            if is_nested(column):
                fields[name] = stack_samples(column, name, batch.names)
            elif isinstance(column, list) and self.specs[name].dtype != NESTED_DTYPE:
                fields[name] = _stack(column, self.specs[name], batch.names)
        return self._to_output(batch)

    def _rebuild_nested(self, batch: Batch) -> None:
        """Replace each nested column that will not be stacked with the data set's own values."""
        for name, column in batch.items():
            if is_nested(column) and (self.unbatched or self.collate_fn or self.specs[name].ragged):
                batch[name] = to_samples(
                    gather(column),
                    len(column),
                    lambda array, details: self.to_tensor(array),
                    copy=self.unbatched,
                )

    def _call_collate_fn(self, samples: Any) -> Any:
        assert self.collate_fn is not None
        batch = self.collate_fn(samples)
        # A function that is written for a data set's own samples may return NumPy arrays.
        if any(spec.dtype == NESTED_DTYPE for spec in self.specs.values()):
            return map_arrays(batch, self.to_tensor)
        return batch

    def _unstacked_batch(self, step: Step, reply: ReceivedBatch) -> Batch:
        """The reply's columns in their fields' types, with skipped samples masked or removed."""
        fields = {name: self._field(name, reply) for name in reply.columns}
        ids, names, mask = reply.ids, reply.names, step.mask
        if reply.bad and self.recipe.on_error == "skip":
            good = np.ones(len(ids), bool)
            good[[sample.row for sample in reply.bad]] = False
            if self.keep_shapes or self.recipe.last_batch == "pad":
                mask = mask & good
            else:
                fields = {name: self._keep_rows(name, rows, good) for name, rows in fields.items()}
                ids, names, mask = (_filter_rows(column, good) for column in (ids, names, mask))
        return Batch(fields, ids, names, mask, step.rows.item(0))

    def _field(self, name: str, reply: ReceivedBatch) -> Any:
        column = reply.columns[name]
        if (finisher := reply.compact.get(name)) is None:
            return _coerce_column(column, self.specs[name])
        noise = [self.to_tensor(array) for array in finisher.noise]
        return CompactImages(self.to_tensor(column), replace(finisher, noise=noise))

    def _keep_rows(self, name: str, column: Any, keep: Any) -> Any:
        if isinstance(column, CompactImages):
            return replace(column, kept_rows=self.to_tensor(np.flatnonzero(keep)))
        if isinstance(column, list) and not self.specs[name].ragged:
            # A group's rows may differ in shape. If no row is kept, the shape would be lost.
            column = stack_rows(column)
        return _filter_rows(column, keep)

    def _to_output(self, batch: Batch) -> Any:
        """Converts the fields of `batch` in place."""
        fields = batch._columns
        for name, value in fields.items():
            if self.specs[name].dtype != NESTED_DTYPE:
                fields[name] = self._to_tensors(value)
            elif not self.collate_fn:
                fields[name] = map_arrays(value, self.to_tensor)
        if self.output is None:
            batch._legend = self.legend
            return batch
        return map_output(
            self.output,
            lambda name: fields[name] if name in fields else self._to_tensors(getattr(batch, name)),
        )

    def _to_tensors(self, value: Any) -> Any:
        if isinstance(value, _ARRAYS):
            return self.to_tensor(value)
        return [self._to_tensors(row) for row in value] if isinstance(value, list) else value

    def _check_name(self, name: str) -> None:
        if name not in (known := [*self.specs, *ROW_ATTRIBUTES]):
            raise RecipeError(f"output names {name!r}, but the batches have only {known}.")


def _filter_rows(column: Any, keep: Any) -> Any:
    if isinstance(column, list):
        return [value for value, is_kept in zip(column, keep, strict=True) if is_kept]
    kept = aligned_empty((int(keep.sum()), *column.shape[1:]), column.dtype)
    return np.take(column, np.flatnonzero(keep), axis=0, out=kept, mode="clip")


def _sample_at(batch: Batch, row: int) -> Batch:
    fields = {
        name: column[row] if isinstance(column, list) else column[row, ...]
        for name, column in batch.items()
    }
    return Batch(fields, batch.ids[row], batch.names[row], batch.mask[row], batch.epoch)


def _copy(value: Any) -> Any:
    return aligned_copy(value) if isinstance(value, np.ndarray) else value


def _coerce_column(column: Any, spec: FieldSpec) -> Any:
    """Cast empty values and narrower types to the field's dtype, as stacking with others would."""
    if spec.dtype == NESTED_DTYPE:
        return column
    if spec.dtype in ("str", "bytes"):
        return [_coerce_text(row, spec.ragged) for row in column]
    if isinstance(column, np.ndarray):
        return _coerce_numbers(column, spec.dtype)
    return [_coerce_numbers(row, spec.dtype) for row in column]


def _coerce_text(row: Any, ragged: bool) -> Any:
    if isinstance(row, np.ndarray | np.generic):
        return row.tolist()
    return [row] if ragged and not isinstance(row, list) else row


def _coerce_numbers(values: Any, dtype: str) -> Any:
    if isinstance(values, list) and not values:
        return np.empty(0, dtype)
    if not isinstance(values, np.ndarray) or values.dtype == dtype:
        return values
    becomes_float = values.dtype.kind in "iu" and dtype.startswith("float")
    if values.size and not (becomes_float or np.can_cast(values.dtype, dtype)):
        return values
    converted = aligned_empty(values.shape, np.dtype(dtype))
    converted[...] = values
    return converted


def _stack(column: list[Any], spec: FieldSpec, names: list[str]) -> Any:
    """Stack a list of rows where the field allows it. Raises `BatchError` if the rows differ."""
    if not column:
        return column

    def require_equal(descriptions: Sequence[str | None], remedy: str) -> None:
        rows = [(names[row], text) for row, text in enumerate(descriptions) if text is not None]
        if outlier := next((row for row in rows if row[1] != rows[0][1]), None):
            raise BatchError(
                f"Field {spec.name!r} cannot be batched: sample {outlier[0]!r} has {outlier[1]}, "
                f"and {rows[0][0]!r} has {rows[0][1]}. {remedy}, or take the samples one by one "
                "with a collate_fn or batch_size=None."
            )

    if not isinstance(column[0], np.ndarray):
        require_equal([_describe_values(row) for row in column], "Fix the record")
        types = [f"the type {type(row).__name__}" for row in column]
        require_equal(types, "End the field with Ragged()")
        return column
    if spec.ragged:
        return column
    require_equal(
        [f"the shape {row.shape}" for row in column],
        "End the field with Pad() or Ragged(), resize or crop images to one size",
    )
    # The server sent a list because a bad sample's row had another shape. That row is now removed.
    return stack_rows(column)


def _describe_values(value: Any) -> str | None:
    if isinstance(value, list):
        return _describe_values(value[0]) if value else None
    is_text = isinstance(value, str | bytes)
    return f"values of the type {type(value).__name__}" if is_text else "numbers"
