"""`Call` on any column. `batch/image_calls.py` adds what a Call between image ops needs."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import BatchContext, OpContext, value_op
from feedline_loader.row_errors import BadRows
from feedline_loader.storage.cache_files import ReportProgress
from feedline_loader.user_code.pool import Program, Workers
from feedline_loader.user_code.transforms import CallItem, prepare_transform, run_transform
from feedline_protocol import ops
from feedline_protocol.columns import Column
from feedline_protocol.recipe import Recipe


def load_calls(
    recipe: Recipe, workers: Workers, progress: ReportProgress
) -> dict[ops.Call, Program]:
    """Load the function of every Call, or raise if the server may not or cannot run it."""
    calls = [op for field in recipe.fields for op in field.ops if isinstance(op, ops.Call)]
    load = partial(workers.load, progress=progress)
    return {op: load(op.function, prepare_transform, op.input, op.output) for op in calls}


def run_call(
    op: ops.Call, items: Sequence[CallItem], draws: Draws, batch: BatchContext
) -> list[CallItem]:
    """The results' arrays lie in the workers' memory. Copy those that outlive the batch."""
    started_at = time.perf_counter()
    results, errors = batch.programs[op].map(run_transform, items, draws.seeds())
    batch.code_seconds += time.perf_counter() - started_at
    if errors:
        raise BadRows({row: _with_advice(op, reason) for row, reason in errors.items()})
    return results


def own_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


@value_op(ops.Call)
def call(op: ops.Call, column: Column, context: OpContext) -> Column:
    batch = context.batch
    plan = batch.plans.get(context.field)
    planar = plan.output_format.planar if plan else None
    # TFRecord stores a class as a list of one number.
    is_one_label = context.column == "label" and not batch.labels_are_sets

    def argument(value: Any) -> Any:
        is_numeric = isinstance(value, np.ndarray | np.generic)
        is_number = is_numeric and (value.ndim == 0 or (is_one_label and value.shape == (1,)))
        return value.item() if is_number else value

    items: list[CallItem] = [(argument(value), planar, []) for value in column]
    return [own_copy(value) for value, _, _ in run_call(op, items, context.draws, batch)]


def _with_advice(op: ops.Call, reason: str) -> str:
    summary = reason.partition("\n")[0]
    if op.input == "auto" and "numpy.ndarray" in summary:
        return f'{reason}\nIf the function takes no array, set Call(input="pillow") or "tensor"'
    if op.annotations and "unexpected keyword argument" in summary:
        return (
            f"{reason}\nAn image's masks and boxes are passed by keyword. If the function moves no "
            "pixel, set Call(annotations=False)"
        )
    return reason
