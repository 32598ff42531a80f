"""Running a field's ops once per batch: `FieldPlan` calls the functions that ops register here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_loader.blobs import Blobs, StoredColumn
from feedline_loader.limits import DataLimits
from feedline_loader.planning.draws import Draws, with_draw_keys
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Array, Sizes
from feedline_loader.row_errors import map_rows
from feedline_loader.user_code.pool import Program
from feedline_protocol import ops
from feedline_protocol.columns import Column
from feedline_protocol.edits import Edit, apply_edit
from feedline_protocol.errors import SampleError
from feedline_protocol.ops.base import BaseOp, Form
from feedline_protocol.ops.mixing import Mixing
from feedline_protocol.recipe import Field

OpT = TypeVar("OpT", bound=BaseOp)
KeyedOp = tuple[BaseOp, tuple[str, int]]
"""An op and the key of its draws."""
_SHAPING_OPS = (ops.Pad, ops.Ragged, ops.Reshape, ops.RandomRow, ops.Noise, ops.Boxes, ops.PerBox)


@dataclass
class CallStage:
    """A Call on an image, and the image ops up to the next Call."""

    op: ops.Call
    key: tuple[str, int]
    image_ops: list[KeyedOp] = field(default_factory=list)


@dataclass
class DeferredEdits:
    """The edits of one field that have been drawn and not applied."""

    edits: list[Edit] = field(default_factory=list)
    noise: list[Array] = field(default_factory=list)
    noise_bytes: int = 0


@dataclass
class BatchContext:
    """The state that the fields of one batch share while it is built. Keys are field names."""

    columns: dict[str, StoredColumn]
    """The source's values, by column name."""
    limits: DataLimits = field(default_factory=DataLimits)
    num_classes: int | None = None
    """The number of classes, if the source knows it."""
    labels_are_sets: bool = False
    """Whether the source's labels list the numbers of each sample's classes."""
    plans: dict[str, ImagePlan] = field(default_factory=dict)
    kept_boxes: dict[str, list[NDArray[np.bool_]]] = field(default_factory=dict)
    mask_fields: set[str] = field(default_factory=set)
    outputs: dict[str, Column] = field(default_factory=dict)
    deferred: dict[str, DeferredEdits] = field(default_factory=dict)
    """The fields whose edits are recorded instead of applied."""
    programs: Mapping[ops.Call, Program] = field(default_factory=dict)
    buckets: NDArray[np.uint8] | None = None
    """With `AspectBuckets`: the index of each row's size."""
    code_seconds: float = 0.0
    """The time spent waiting for the users' functions."""

    def size_axes(self, name: str) -> tuple[int, ...]:
        """The axes whose length may vary: an image's or mask's height and width, or else axis 0."""
        if plan := self.plans.get(name):
            return (1, 2) if plan.output_format.planar else (0, 1)
        return (0, 1) if name in self.mask_fields else (0,)


@dataclass(frozen=True)
class OpContext:
    """What a value op gets besides its column: its field's name, its own draws, and the batch."""

    field: str
    draws: Draws
    batch: BatchContext
    column: str | None = None
    """The source column that the field reads."""

    def edit(self, images: Column, edit: Edit, noise: Array | None = None) -> None:
        """Apply an edit to the field's images, or record it if the field is to be finished later.

        `noise` is what an `Erase` fills its box with.
        """
        deferred = self.batch.deferred.get(self.field)
        record = deferred or DeferredEdits()
        if noise is not None:
            edit = msgspec.structs.replace(edit, noise=len(record.noise))
            record.noise.append(noise)
            record.noise_bytes += noise.nbytes
        if deferred:
            self.batch.limits.check_batch(len(images), record.noise_bytes)
            record.edits.append(edit)
        else:
            planar = self.batch.plans[self.field].output_format.planar
            apply_edit(edit, images, planar, record.noise)


ImageFunction = Callable[[OpT, ImagePlan, Draws], None]
ValueFunction = Callable[[OpT, Column, OpContext], Column]

IMAGE_OPS: dict[type[BaseOp], ImageFunction[Any]] = {}
VALUE_OPS: dict[type[BaseOp], ValueFunction[Any]] = {}


def image_op(op: type[OpT]) -> Callable[[ImageFunction[OpT]], ImageFunction[OpT]]:
    """Register a function that adds the op to an image's plan."""
    return lambda function: IMAGE_OPS.setdefault(op, function)


def value_op(op: type[OpT]) -> Callable[[ValueFunction[OpT]], ValueFunction[OpT]]:
    """Register a function that takes a field's column and returns the new column."""
    return lambda function: VALUE_OPS.setdefault(op, function)


class FieldPlan:
    """A field's ops by stage: decoding, image ops for the engine, then value ops on the host.

    To run the ops, first import `feedline_loader.ops`, which registers their functions.
    """

    def __init__(self, field: Field) -> None:
        self.spec = field
        self.name = field.name
        self.column = field.source_column()
        self.stored_dtype: str | None = None
        """The type of the source's column, if the source knows it."""
        self.decode_op: ops.Decode | ops.RawPixels | None = None
        self.image_ops: list[KeyedOp] = []
        """The image ops before any Call."""
        self.call_stages: list[CallStage] = []
        self.value_ops: list[KeyedOp] = []
        self.annotation_op: BaseOp | None = None
        """The Mask, Boxes or PerBox op, which keeps this field aligned with another."""
        self.follows: str | None = None
        """The name of that other field."""
        self.annotation_end = 0
        """The number of value ops up to and including `annotation_op`."""
        self.is_ragged = field.has(ops.Ragged, ops.Boxes, ops.PerBox) and not field.has(ops.Pad)
        pads_to_longest = any(isinstance(op, ops.Pad) and op.length is None for op in field.ops)
        self.size_varies = self.is_ragged or pads_to_longest
        self.may_be_scalar = not field.has(ops.Decode, ops.RawPixels, ops.Call, *_SHAPING_OPS)
        form = Form.STORED
        for op, key in with_draw_keys(field.ops):
            form = op.form_after(form)
            if isinstance(op, ops.Decode | ops.RawPixels):
                self.decode_op = op
            elif form not in (Form.PIXELS, Form.TENSOR):
                self.value_ops.append((op, key))
            elif isinstance(op, ops.Call):
                self.call_stages.append(CallStage(op, key))
            else:
                (self.call_stages[-1] if self.call_stages else self).image_ops.append((op, key))
            if isinstance(op, ops.Mask | ops.Boxes | ops.PerBox):
                self.annotation_op, self.follows = op, op.field_needed()[0]
                self.annotation_end = len(self.value_ops)

    @property
    def can_finish_later(self) -> bool:
        """Whether this is an image field whose only steps after the engine are edits."""
        only_edits = all(isinstance(op, ops.RandomErasing | Mixing) for op, _ in self.value_ops)
        return self.decode_op is not None and only_edits

    def plan(
        self,
        sizes: Sizes,
        draws: Draws,
        earlier: dict[str, ImagePlan] | None = None,
        buckets: NDArray[np.uint8] | None = None,
    ) -> ImagePlan:
        """Plan the image ops for one batch, whose images have the given stored sizes."""
        assert self.decode_op is not None
        plan = ImagePlan(sizes, self.decode_op.channels, earlier)
        plan.buckets = buckets
        self.add_ops(plan, self.image_ops, draws)
        return plan

    def add_ops(self, plan: ImagePlan, image_ops: Sequence[KeyedOp], draws: Draws) -> None:
        for op, key in image_ops:
            op_draws, before = draws.substream(self.name, *key), plan.first_resample
            IMAGE_OPS[type(op)](op, plan, op_draws)
            after = plan.first_resample
            if op_draws.was_used and (after.box is not before.box or after.size is not before.size):
                plan.mark_random_crop()

    def stored_values(self, batch: BatchContext, rows: int) -> Column:
        """The field's source column, with the default in place of missing values."""
        if self.column is None:
            return []
        column = batch.columns.get(self.column, [None] * rows)
        if isinstance(column, np.ndarray):
            return column
        if isinstance(column, Blobs):
            return list(column)
        if NoneType in map(type, column):
            column = map_rows(lambda value: self._default() if value is None else value, column)
        if self.stored_dtype in (None, "str", "object") or isinstance(
            self.spec.default, str | None
        ):
            return column
        # Every batch gets the same type, whether or not it has a missing value.
        default = np.array(self.spec.default)
        dtype = np.dtype(self.stored_dtype)
        if dtype.kind != "f" and (default.astype(dtype) != default).any():
            dtype = np.result_type(dtype, default.dtype)
        return [v.astype(dtype, copy=False) if isinstance(v, np.ndarray) else v for v in column]

    def run_value_ops(
        self, column: Column, batch: BatchContext, draws: Draws, part: slice = slice(None)
    ) -> None:
        """Run the value ops, or a part of them, on `column`. The result goes to `batch.outputs`."""
        for op, key in self.value_ops[part]:
            context = OpContext(self.name, draws.substream(self.name, *key), batch, self.column)
            column = VALUE_OPS[type(op)](op, column, context)
        batch.outputs[self.name] = column

    def _default(self) -> Array | bytes | str:
        default: Any = self.spec.default
        if default is None:
            raise SampleError(
                f"the record lacks {self.column!r}; give Field({self.name!r}) a default"
            )
        if isinstance(default, str):
            return default if self.stored_dtype in ("str", "object") else default.encode()
        values = np.atleast_1d(default)
        if values.size == 0:
            return values.astype(np.int64)
        is_float = values.dtype.kind == "f" and not self.stored_dtype
        return values.astype(np.float32) if is_float else values
