"""The path of one batch: read the samples, plan their ops, run the engine, stack the columns."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

import feedline_loader.ops  # noqa: F401 (registers the function of every op)
from feedline_loader.batch.bad_samples import RecoveringRunner, Substitutes
from feedline_loader.batch.data_warnings import DataWarnings
from feedline_loader.batch.image_calls import ImageCalls
from feedline_loader.batch.pixels import DecodeOp, load_images
from feedline_loader.batch.reading import AdaptiveReader
from feedline_loader.batch.schema import Schema, run_survey
from feedline_loader.blobs import Blobs
from feedline_loader.engines.base import Engine
from feedline_loader.limits import DataLimits
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import BatchContext, DeferredEdits, FieldPlan
from feedline_loader.planning.steps import Allocate, ImageJob, Sizes, View
from feedline_loader.row_errors import BadRows
from feedline_loader.sources.base import Rows, Source, short_digest
from feedline_loader.sources.mix import parts_of
from feedline_loader.user_code.pool import Program
from feedline_protocol.columns import Column, StackedRows
from feedline_protocol.edits import Finisher
from feedline_protocol.errors import ProtocolError
from feedline_protocol.finishing import Finishing
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import BadSample
from feedline_protocol.nested import NestedRow
from feedline_protocol.ops import Call, Decode, Text
from feedline_protocol.recipe import Recipe
from feedline_protocol.selection import Selection, select


@dataclass
class BuiltBatch:
    columns: dict[str, Column]
    ids: Ids
    names: list[bytes]
    bad: list[BadSample]
    """The requested samples that turned out to be bad. Their rows hold substitutes."""
    seconds: dict[str, float]
    """The time spent in each stage."""
    compact: dict[str, Finisher]
    """What is left to do to each column that has yet to be normalized or edited."""

    def nbytes(self) -> int:
        noise = [array for finisher in self.compact.values() for array in finisher.noise]
        return _nbytes([*self.columns.values(), self.names, noise])


@dataclass
class PendingBatch:
    """A batch on its way through `BatchBuilder.read` and `BatchBuilder.compute`."""

    rows: Ids
    """The epoch, position and sample id of each row."""
    draws: Draws
    substitutes: Substitutes
    seconds: dict[str, float]
    stored: Rows | None = None
    """The samples that `read` has fetched and `compute` has not yet turned into a batch."""

    def nbytes(self) -> int:
        return _nbytes(list(self.stored.columns.values())) if self.stored else 0


def _nbytes(value: object) -> int:
    if isinstance(value, StackedRows):
        return value.array.nbytes
    if isinstance(value, list):
        kinds = set(map(type, value))
        if kinds <= {bytes, memoryview}:
            return sum(map(len, value))
        if kinds <= {np.ndarray, NestedRow}:
            return sum([row.nbytes for row in value])
        return sum(map(_nbytes, value))
    return (
        value.nbytes if isinstance(value, np.ndarray | memoryview | Blobs) else sys.getsizeof(value)
    )


class BatchBuilder:
    """Builds the batches of one recipe from an opened source. Many threads may call it at once."""

    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        engine: Engine,
        limits: DataLimits,
        selection: Selection | None = None,
        programs: Mapping[Call, Program] | None = None,
        buckets: NDArray[np.uint8] | None = None,
    ) -> None:
        """`selection` is needed if the recipe's samples depend on the source's columns,
        `programs` if the recipe has a Call, and each sample's bucket if it has AspectBuckets."""
        self._recipe = recipe
        self._source = source
        self._engine = engine
        self._limits = limits
        self._programs = programs or {}
        self._buckets = buckets
        self._selection = selection or select(recipe, source.count, source.part_counts)
        self._fields: list[FieldPlan] = []
        self._source_columns: list[str] = []
        # Fields that decode the same column in the same way share one job, and so one decode.
        self._decode_groups: dict[tuple[str, DecodeOp], list[FieldPlan]] = {}
        for field in recipe.fields:
            self._add_field(FieldPlan(field))
        self._runners = [RecoveringRunner(engine) for _ in self._decode_groups]
        self._image_calls = {
            field.name: ImageCalls(field, self._fields, engine)
            for field in self._fields
            if field.call_stages
        }
        self._awaiting_calls = [f for each in self._image_calls.values() for f in each.annotations]
        columns = list(dict.fromkeys(self._source_columns))
        self._reader = self._batch_reader = AdaptiveReader(source, columns)
        if recipe.sampling and (window := recipe.sampling.shuffle_window):
            # Not for the survey or for substitutes, whose samples are from all over the source.
            self._batch_reader = AdaptiveReader(source.with_window(window), columns)

        self.data_warnings = DataWarnings()
        survey = run_survey(self._build_survey, recipe, source, limits)
        self._schema = Schema(self._fields, survey)
        self.info = self._schema.dataset_info(source)
        warnings = self.info.warnings + self.data_warnings.inspect(self._fields, survey)
        if "label" in columns:
            warnings += tuple(filter(None, (part.label_warning for part in parts_of(source))))
        self.info = msgspec.structs.replace(self.info, warnings=warnings)
        self._add_table_columns_to_info()
        if any(isinstance(op, Decode) and op.reduced for _, op in self._decode_groups):
            self._warn_unless_engine_reduces()
        self._finishers: dict[str, Finisher] = {}
        self._edited: set[str] = set()
        self.finishings: dict[str, Finishing] = {}
        """How to normalize each field that has no edits and can be sent compact (as uint8)."""
        for plan in self._fields:
            calls = self._image_calls.get(plan.name)
            if plan.can_finish_later and (calls is None or calls.ends_in_engine):
                self._add_finisher(plan, survey.plans[plan.name].view())
        self._min_row_bytes = sum(
            math.prod(side or 1 for side in spec.shape) * np.dtype(spec.dtype).itemsize
            for spec in self.info.fields
        )

    def _add_field(self, field: FieldPlan) -> None:
        """Check that the source has the field's columns. An absent optional field is left out."""
        if field.column is not None:
            may_be_absent = field.spec.optional or field.spec.default is not None
            if self._source.require(field.column, optional=may_be_absent and not field.decode_op):
                self._source_columns.append(field.column)
                if stored := self._source.table_columns.get(field.column):
                    field.stored_dtype = stored.dtype
            elif field.spec.optional:
                return
            elif self._source.runs_code:
                # Only a few samples were checked for the column, and others may have it.
                self._source_columns.append(field.column)
        for column in (column for op in field.spec.ops for column in op.extra_columns()):
            self._source.require(column)
            self._source_columns.append(column)
        self._fields.append(field)
        if field.column and field.decode_op:
            self._decode_groups.setdefault((field.column, field.decode_op), []).append(field)

    def _add_table_columns_to_info(self) -> None:
        """A table's further columns count as content only if the recipe reads them."""
        known, info = self._source.table_columns, self.info
        if columns := {name: known[name] for name in sorted(self._source_columns) if name in known}:
            digests = [info.content_digest, *(column.digest for column in columns.values())]
            as_text = {field.column for field in self._fields if field.spec.has(Text)}
            warnings = [c.warning for name, c in columns.items() if name not in as_text]
            self.info = msgspec.structs.replace(
                info,
                content_digest=short_digest(" ".join(digests).encode()),
                warnings=(*info.warnings, *filter(None, warnings)),
            )

    def _warn_unless_engine_reduces(self) -> None:
        if not self._engine.reduces_jpegs:
            warning = (
                f"reduced_decode is ignored, because the {self._engine.name} engine always decodes "
                "at full size. Drop the option, or use the tuned CPU engine (--device cpu)."
            )
            self.info = msgspec.structs.replace(self.info, warnings=(*self.info.warnings, warning))

    def _add_finisher(self, field: FieldPlan, view: View) -> None:
        finishing = self._engine.measure_normalization(view)
        if field.value_ops:
            self._edited.add(field.name)
        elif finishing:
            self.finishings[field.name] = finishing
        else:
            return
        self._finishers[field.name] = Finisher(finishing, view.output_format.planar)

    def compact_fields(self, *, with_edits: bool) -> Collection[str]:
        """The fields that a client can finish, depending on whether it can apply edits."""
        return self._finishers if with_edits else self.finishings

    def check_rows(self, rows: Ids) -> None:
        """Refuse an invalid or oversized request before any work is done for it."""
        if rows.min() < 0 or rows[:, 2].max() >= self._source.count:
            raise ProtocolError(
                f"Epochs and positions start at 0, and ids run from 0 to {self._source.count - 1}."
            )
        self._limits.check_batch(len(rows), self.min_batch_bytes(len(rows)))

    def min_batch_bytes(self, rows: int) -> int:
        return rows * self._min_row_bytes

    def start(self, rows: Ids) -> PendingBatch:
        substitutes = Substitutes(self._recipe, self._source, self._selection, rows)
        draws = Draws(self._recipe.seed, rows[:, 0], rows[:, 1])
        return PendingBatch(rows, draws, substitutes, defaultdict(float))

    def read(self, pending: PendingBatch) -> None:
        """The only step that waits for storage. Unreadable samples get substitutes."""
        # Clear `pending` first, so that a retry after an exception reads the whole batch.
        stored, pending.stored = pending.stored, None
        reader, ids, seconds = self._reader, pending.substitutes.ids, pending.seconds
        draws = pending.draws
        if stored:
            stored = reader.reread(stored, ids, draws, seconds)
        else:
            stored = self._batch_reader.read(ids, draws, seconds)
        while stored.errors:
            pending.substitutes.replace(stored.errors)
            stored = reader.reread(stored, ids, draws, seconds)
        pending.stored = stored

    def compute(
        self, pending: PendingBatch, allocate: Allocate = np.empty, compact: Collection[str] = ()
    ) -> BuiltBatch | None:
        """Run the ops on the samples that `read` stored in `pending`.

        Returns None if some samples are bad. The caller must then call `read` to get their
        substitutes, and `compute` again. The fields in `compact` are left unfinished.
        """
        stored, pending.stored = pending.stored, None
        assert stored is not None
        ids, draws, seconds = pending.substitutes.ids, pending.draws, pending.seconds
        try:
            # A substitute gets the bucket of the sample that it replaces, and so the batch's size.
            requested = pending.rows[:, 2]
            batch = self._run_fields(stored, requested, draws, allocate, seconds, compact)
        except BadRows as failure:
            pending.substitutes.replace(failure.reasons)
            pending.stored = replace(stored, errors=failure.reasons)
            return None
        columns, names = self._schema.stack(batch), stored.names or self._source.names(ids)
        bad = list(pending.substitutes.bad_samples.values())
        finishers = {name: self._finishers[name] for name in compact}
        for name, record in batch.deferred.items():
            finishers[name] = replace(
                finishers[name], edits=tuple(record.edits), noise=record.noise
            )
        return BuiltBatch(columns, ids, names, bad, seconds, finishers)

    def finish(self, batch: BuiltBatch, allocate: Allocate, keep: Container[str]) -> BuiltBatch:
        """Finish the compact columns that are not in `keep`. The given batch is not changed."""
        columns, compact = dict(batch.columns), dict(batch.compact)
        for name in batch.compact:
            if name not in keep:
                columns[name] = compact.pop(name).finish(
                    columns[name], allocate, self._engine.normalize
                )
        return replace(batch, columns=columns, compact=compact)

    def _build_survey(self, ids: Ids, draws: Draws, allocate: Allocate) -> BatchContext:
        seconds = defaultdict[str, float](float)
        if (stored := self._reader.read(ids, draws, seconds)).errors:
            raise BadRows(stored.errors)
        # As in a real batch, all the rows get one sample's bucket.
        return self._run_fields(stored, np.full_like(ids, ids[0]), draws, allocate, seconds)

    def _run_fields(
        self,
        stored: Rows,
        requested: Ids,
        draws: Draws,
        allocate: Allocate,
        seconds: dict[str, float],
        compact: Collection[str] = (),
    ) -> BatchContext:
        """Compute every field, or raise BadRows. Cheap checks run before the costly engine."""
        batch = BatchContext(stored.columns, self._limits, self._source.num_classes)
        batch.labels_are_sets = self._source.labels_are_sets
        batch.deferred = {name: DeferredEdits() for name in compact if name in self._edited}
        as_uint8 = [name for name in compact if self._finishers[name].finishing]
        batch.programs = self._programs
        batch.buckets = None if self._buckets is None else self._buckets[requested]
        count = len(requested)
        with _timed(seconds, "plan", batch):
            jobs = self._plan_jobs(batch, stored.image_sizes, draws, as_uint8)
            self._check_limits([view for job in jobs for view in job.views.values()], count)
            for field in self._fields:
                if field.decode_op is None:
                    part = slice(field.annotation_end if field in self._awaiting_calls else None)
                    field.run_value_ops(field.stored_values(batch, count), batch, draws, part)
        with _timed(seconds, "engine", batch):
            for job, runner in zip(jobs, self._runners, strict=True):
                outputs = {
                    name: view.allocate(np.empty if name in self._image_calls else allocate)
                    for name, view in job.views.items()
                }
                for stage, spent in runner(job, outputs).items():
                    seconds[stage] += spent
                batch.outputs.update(outputs)
            for name, calls in self._image_calls.items():
                calls.run(batch, draws, allocate, compact=name in as_uint8)
            for field in self._awaiting_calls:
                rest = slice(field.annotation_end, None)
                field.run_value_ops(batch.outputs[field.name], batch, draws, rest)
            for field in self._fields:
                if field.decode_op is not None:
                    field.run_value_ops(batch.outputs[field.name], batch, draws)
        return batch

    def _plan_jobs(
        self, batch: BatchContext, sizes: dict[str, Sizes], draws: Draws, compact: Container[str]
    ) -> list[ImageJob]:
        max_pixels, report_loss = self._limits.max_pixels, self.data_warnings.add_loss
        jobs = {
            (column, op): load_images(
                op, column, batch.columns, max_pixels, sizes.get(column), report_loss
            )
            for column, op in self._decode_groups
        }
        # In the recipe's order, because a paired image follows the plan of an earlier field.
        for field in self._fields:
            if field.column and field.decode_op:
                job = jobs[field.column, field.decode_op]
                plan = field.plan(job.sizes, draws, batch.plans, batch.buckets)
                batch.plans[field.name] = plan
                self._limits.check_pixels(plan.max_canvas_pixels)
                job.views[field.name] = plan.view(field.name in compact and not field.call_stages)
        return list(jobs.values())

    def _check_limits(self, views: list[View], rows: int) -> None:
        row_bytes = sum(op.bytes_made() for field in self._fields for op, _ in field.value_ops)
        self._limits.check_batch(rows, rows * row_bytes + sum(view.nbytes() for view in views))
        for view in views:
            self._limits.check_pixels(view.max_pixels())


@contextmanager
def _timed(seconds: dict[str, float], stage: str, batch: BatchContext) -> Iterator[None]:
    """The time in users' functions goes to the stage "code" instead."""
    start, batch.code_seconds = time.perf_counter(), 0.0
    try:
        yield
    finally:
        seconds[stage] += time.perf_counter() - start - batch.code_seconds
        if batch.code_seconds:
            seconds["code"] += batch.code_seconds
