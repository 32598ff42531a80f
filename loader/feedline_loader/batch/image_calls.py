"""The stages of an image field after its first Call: the user's function, then more native ops."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline_loader.engines.base import Engine
from feedline_loader.ops.call import own_copy, run_call
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import VALUE_OPS, BatchContext, CallStage, FieldPlan, OpContext
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Allocate, Array, ImageJob, OutputFormat
from feedline_loader.row_errors import reject_rows
from feedline_loader.user_code.annotations import BOXES, MASK
from feedline_loader.user_code.transforms import CallItem
from feedline_protocol import ops
from feedline_protocol.columns import Column
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import Form

_MAX_SCALED_VALUE = 4
"""Pixels that are scaled to 0..1, or normalized with ImageNet's mean and std, stay below this."""


class _Kind(NamedTuple):
    """What a function returned, apart from its height and width."""

    dtype: str
    axes: int
    channels: int = 0
    planar: bool = False

    @classmethod
    def of(cls, value: Any, planar: bool | None) -> "_Kind":
        if not isinstance(value, np.ndarray):
            return cls(type(value).__name__, 0)
        if value.ndim < 3:
            return cls(value.dtype.name, value.ndim)
        return cls(value.dtype.name, value.ndim, value.shape[-3 if planar else -1], bool(planar))

    @property
    def suits_engine(self) -> bool:
        return self.dtype == "uint8" and self.axes == 3 and self.channels in (1, 3)

    def __str__(self) -> str:
        if not self.channels:
            return f"{self.dtype} with {self.axes} axes"
        layout = "N" * (self.axes - 3) + ("CHW" if self.planar else "HWC")
        return f"{self.dtype} {layout} with {self.channels} channel(s)"


class ImageCalls:
    """Runs one field's Call stages, and keeps the field's masks and boxes aligned with it."""

    def __init__(self, field: FieldPlan, fields: Sequence[FieldPlan], engine: Engine) -> None:
        self._field = field
        self._runners = [engine.new_runner() for _ in field.call_stages]
        self._kinds: dict[int, _Kind] = {}
        """What each stage's function returned in the survey. It must keep returning that."""
        self.annotations: list[FieldPlan] = []
        """The fields that follow the image. They stop after their Mask, Boxes or PerBox op."""
        for other in fields:
            if other.follows in (field.name, *(each.name for each in self.annotations)):
                self.annotations.append(other)

    @property
    def ends_in_engine(self) -> bool:
        """Whether the engine writes the field's output, which can then be left as uint8."""
        last = len(self._runners) - 1
        return bool(self._field.call_stages[last].image_ops) and self._kinds[last].suits_engine

    def run(self, batch: BatchContext, draws: Draws, allocate: Allocate, compact: bool) -> None:
        """Replace the outputs of the image and its annotations with those of the last stage."""
        field = self._field
        stored_size = batch.plans[field.name].stored_size
        planar: list[bool | None] = [batch.plans[field.name].output_format.planar] * draws.rows
        for number, stage in enumerate(field.call_stages):
            is_last = stage is field.call_stages[-1]
            stage_allocate: Allocate = allocate if is_last else np.empty
            images, planar = self._call(stage, planar, batch, draws)
            needs_images = stage.image_ops or self.annotations or (is_last and field.value_ops)
            if needs_images:
                images, kind = self._check_kinds(number, images, planar)
            if not needs_images or self._is_used_as_values(stage, kind):
                context = OpContext(field.name, draws, batch)
                for cast, _ in stage.image_ops:
                    images = list(VALUE_OPS[type(cast)](cast, images, context))
                batch.outputs[field.name] = _stack(images, stage_allocate, batch)
                continue
            plan = self._plan(stage, images, kind, batch, draws)
            if stage.image_ops and kind.suits_engine:
                view = plan.view(compact=compact and is_last)
                batch.limits.check_pixels(max(plan.max_canvas_pixels, view.max_pixels()))
                batch.limits.check_batch(len(images), view.nbytes())
                if kind.planar:
                    images = [np.moveaxis(image, 0, -1).copy() for image in images]
                output: Column = view.allocate(stage_allocate)
                job = ImageJob(images, None, {field.name: view}, plan.stored_size)
                self._runners[number](job, {field.name: output})
            else:
                formatted = [_format(image, kind, plan.output_format) for image in images]
                output = _stack(formatted, stage_allocate, batch)
            batch.outputs[field.name], planar = output, [plan.output_format.planar] * len(images)
            self._move_annotations(batch, draws)
        batch.plans[field.name].stored_size = stored_size

    def _call(
        self, stage: CallStage, planar: list[bool | None], batch: BatchContext, draws: Draws
    ) -> tuple[list[Any], list[bool | None]]:
        name = self._field.name
        passed = self.annotations if stage.op.annotations else []
        columns = [(field.name, _kind_of(field), batch.outputs[field.name]) for field in passed]
        items: list[CallItem] = [
            (image, planar[row], [(field, kind, column[row]) for field, kind, column in columns])
            for row, image in enumerate(batch.outputs[name])
        ]
        results = run_call(stage.op, items, draws.substream(name, *stage.key), batch)
        images, planar, annotations = map(list, zip(*results, strict=True))
        for index, field in enumerate(passed):
            batch.outputs[field.name] = [own_copy(row[index][2]) for row in annotations]
        return images, planar

    def _check_kinds(
        self, number: int, images: list[Any], planar: list[bool | None]
    ) -> tuple[list[Any], _Kind]:
        images = [image[..., None] if np.ndim(image) == 2 else image for image in images]
        kinds = list(map(_Kind.of, images, planar))
        if number not in self._kinds:
            self._kinds[number] = statistics.mode(kinds)
            self._check_range(self._field.call_stages[number], images)
        usual = self._kinds[number]
        reject_rows(
            [kind != usual for kind in kinds],
            lambda row: f"Call's function returned {kinds[row]}, but for most samples {usual}",
        )
        if usual.channels:
            reject_rows([not image.size for image in images], lambda _: "its image is empty")
        return images, usual

    def _check_range(self, stage: CallStage, images: list[Any]) -> None:
        """Refuse to divide by 255 again what `ToTensor`, for example, has already divided."""
        first = next((op for op, _ in stage.image_ops if isinstance(op, ops.Normalize)), None)
        if first is None or first.max_value != 255:
            return
        if all(np.asarray(image).dtype.kind == "f" for image in images):
            largest = max(np.abs(image).max(initial=0) for image in images)
            if 0 < largest < _MAX_SCALED_VALUE:
                raise RecipeError(
                    f"Field {self._field.name!r}: Normalize divides by 255, but Call's function "
                    f"returns floats of at most {largest:.3g}. Set Normalize(max_value=1), or let "
                    "the function return uint8."
                )

    def _is_used_as_values(self, stage: CallStage, kind: _Kind) -> bool:
        """Whether the result is not an image. Raises RecipeError if a later op cannot take it."""
        later = [op for op, _ in stage.image_ops]
        is_last = stage is self._field.call_stages[-1]
        for op in later + [op for op, _ in self._field.value_ops if is_last]:
            if Form.VALUES in op.takes:
                continue
            if Form.TENSOR not in op.takes and not kind.suits_engine:
                self._refuse(f"{type(op).__name__} needs a uint8 image of 1 or 3 channels", kind)
            if kind.axes < 3 or (kind.axes > 3 and op not in later):
                self._refuse(f"{type(op).__name__} needs an image", kind)
            parameters = (getattr(op, name, 0) for name in ("mean", "std", "value"))
            if any(np.size(values) not in (1, kind.channels) for values in parameters):
                self._refuse(f"{type(op).__name__} has values for other channels", kind)
        if self.annotations and kind.axes != 3:
            self._refuse(f"the field {self.annotations[0].name!r} must follow an image", kind)
        return kind.axes < 3

    def _refuse(self, problem: str, kind: _Kind) -> None:
        raise RecipeError(
            f"Field {self._field.name!r}: {problem}, but Call's function returns {kind}. "
            "Change the function, or reorder the ops."
        )

    def _plan(
        self, stage: CallStage, images: list[Array], kind: _Kind, batch: BatchContext, draws: Draws
    ) -> ImagePlan:
        name = self._field.name
        sizes = np.array(
            [i.shape[-2:] if kind.planar else i.shape[-3:-1] for i in images], np.int64
        )
        if self.annotations and not stage.op.annotations:
            reject_rows(
                (sizes != batch.plans[name].size).any(axis=1),
                lambda _: (
                    "Call(annotations=False) changed the image's size, so its masks and "
                    "boxes no longer fit it"
                ),
            )
        plan = batch.plans[name] = ImagePlan(sizes, kind.channels)
        is_normalized = any(isinstance(op, ops.Normalize) for op, _ in stage.image_ops)
        dtype = "uint8" if is_normalized and kind.dtype != "float16" else kind.dtype
        plan.output_format = msgspec.structs.replace(
            plan.output_format, dtype=dtype, planar=kind.planar
        )
        self._field.add_ops(plan, stage.image_ops, draws)
        return plan

    def _move_annotations(self, batch: BatchContext, draws: Draws) -> None:
        """Run each annotation's op again, on the function's result and with the new plan."""
        for field in self.annotations:
            op, column = field.annotation_op, batch.outputs[field.name]
            if isinstance(op, ops.Mask):
                op = ops.Mask(op.image, op.ignore, op.dtype)
            elif isinstance(op, ops.Boxes):
                op = ops.Boxes((field.name,), "pixels", op.image)
            assert op is not None
            context = OpContext(field.name, draws, replace(batch, columns={field.name: column}))
            batch.outputs[field.name] = VALUE_OPS[type(op)](op, column, context)


def _kind_of(field: FieldPlan) -> str:
    op = field.annotation_op
    return op.boxes if isinstance(op, ops.PerBox) else MASK if isinstance(op, ops.Mask) else BOXES


def _format(image: Array, kind: _Kind, output: OutputFormat) -> Array:
    """Normalize, Layout and Cast, for the results that an engine does not take."""
    if set(output.scale) != {1} or any(output.shift):
        shape = (-1, 1, 1) if kind.planar else (-1,)
        scale, shift = (
            np.array(v, np.float32).reshape(shape) for v in (output.scale, output.shift)
        )
        image = image * scale + shift
    if output.planar != kind.planar:
        image = np.moveaxis(image, -1, -3) if output.planar else np.moveaxis(image, -3, -1)
    if output.dtype == "uint8" and kind.dtype != "uint8":
        # Round and saturate, as the engines do. NumPy would truncate and wrap around.
        image = np.rint(image.astype(np.float32)).clip(0, 255)
    return image.astype(output.dtype, copy=False)


def _stack(rows: list[Any], allocate: Allocate, batch: BatchContext) -> Column:
    """Copy the rows out of the workers' memory: into one array, if they are alike."""
    arrays = [row for row in rows if isinstance(row, np.ndarray)]
    batch.limits.check_batch(len(rows), sum(array.nbytes for array in arrays))
    if len(arrays) < len(rows) or len({(array.shape, array.dtype) for array in arrays}) > 1:
        return list(map(own_copy, rows))
    stacked = allocate([len(rows), *arrays[0].shape], arrays[0].dtype)
    return np.stack(arrays, out=stacked)
