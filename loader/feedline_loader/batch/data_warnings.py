"""Warnings about data that loads without an error, but is probably not what the user expects."""

from collections.abc import Sequence

from feedline_loader.images.conversion import Conversion
from feedline_loader.images.masks import MaskValues
from feedline_loader.images.prepare import find_lost_drawing
from feedline_loader.ops.masks import read_mask
from feedline_loader.planning.field import BatchContext, FieldPlan
from feedline_protocol import ops

_RANDOM_MOVES = (
    *(ops.RandomCrop, ops.RandomResizedCrop, ops.RandomResize, ops.RandomRotation),
    *(ops.RandomAffine, ops.RandomHorizontalFlip, ops.RandomVerticalFlip),
)


class DataWarnings:
    """Keeps one warning for each column of a recipe."""

    def __init__(self) -> None:
        self._by_column: dict[str, str] = {}
        self._from_survey = 0

    def since_survey(self) -> list[str]:
        """The warnings that batches have added. Other threads may add more at any time."""
        return list(self._by_column.values())[self._from_survey :]

    def add_loss(self, column: str, loss: str) -> None:
        """Note that decoding lost most of an image."""
        self._by_column.setdefault(
            column,
            f"An image in {column!r} is mostly lost in decoding: {loss}. "
            "`feedline check` lists all such images.",
        )

    def inspect(self, fields: Sequence[FieldPlan], survey: BatchContext) -> tuple[str, ...]:
        """The warnings for the survey, which also gets the checks that are too slow for batches."""
        for field in fields:
            if field.column not in survey.columns:
                continue
            if isinstance(field.decode_op, ops.Decode):
                self._inspect_transparency(field.column, field.decode_op, survey)
            elif field.spec.ops and isinstance(op := field.spec.ops[0], ops.Mask):
                self._inspect_masks(field, op, survey)
        self._inspect_pairs(fields)
        self._from_survey = len(self._by_column)
        return tuple(self._by_column.values())

    def _inspect_pairs(self, fields: Sequence[FieldPlan]) -> None:
        moved = {
            field.column: field.name
            for field in fields
            if field.decode_op
            and field.spec.has(*_RANDOM_MOVES)
            and not field.spec.has(ops.SameGeometry)
        }
        if len(moved) > 1:
            first, second, *_ = moved.values()
            self._by_column[f"{first} {second}"] = (
                f"{first!r} and {second!r} are cropped, flipped or rotated independently. If they "
                f"show the same scene, give {second!r} SameGeometry({first!r}) instead."
            )

    def _inspect_transparency(self, column: str, op: ops.Decode, survey: BatchContext) -> None:
        files = (value for value in survey.columns[column] if isinstance(value, bytes | memoryview))
        losses = (find_lost_drawing(file, Conversion.of(op)) for file in files)
        if loss := next(filter(None, losses), None):
            self.add_loss(column, loss)

    def _inspect_masks(self, field: FieldPlan, op: ops.Mask, survey: BatchContext) -> None:
        values, sizes = MaskValues(op), survey.plans[op.image].stored_size
        for value, size in zip(field.stored_values(survey, len(sizes)), sizes, strict=True):
            values.add(read_mask(op, value, size, survey.limits.max_pixels))
        for warning in values.warnings():
            self._by_column[field.name] = f"{warning}."
