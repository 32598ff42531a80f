"""Fetching one batch for `feedline peek`, without making the batches before it."""

import os
import warnings
from typing import Any

import numpy as np

from feedline import Batch, Field, Loader, Recipe, ops
from feedline_protocol.columns import stack_rows
from feedline_protocol.errors import FeedlineWarning, RecipeError, SourceError
from feedline_protocol.sources import Source
from feedline_server.cli.common import inputs
from feedline_server.cli.common.terminal import ShowProgress
from feedline_server.cli.peek.report import Report

_DEFAULT_BATCH_SIZE = 16
_SAMPLES_TRIED = 64


def build_recipe(
    argument: str,
    preset: str | None,
    raw_settings: list[str] | None,
    columns: list[str] | None,
    batch_size: int | None,
    server: str | None,
    show: ShowProgress,
) -> Recipe:
    """The preset's recipe, the recipe file, or else a recipe that only decodes the source."""
    settings = inputs.parse_settings(raw_settings)
    if columns and (preset or inputs.is_recipe_file(argument)):
        raise RecipeError("--column cannot be used with a preset or a recipe. Leave it out.")
    if preset is not None:
        return inputs.preset_recipe(preset, argument, settings, batch_size or _DEFAULT_BATCH_SIZE)
    source, recipe = inputs.parse_source(argument, settings)
    if recipe is not None:
        changes = {"batch_size": batch_size} if batch_size else {}
        return recipe.replace(**changes | inputs.parse_values(settings))
    unknown = {k: v for k, v in settings.items() if k not in Recipe.__struct_fields__}
    inputs.reject_unused(unknown, source)
    fields = [Field("image", (ops.Decode(),)), Field("label", optional=True)]
    if columns:
        fields = [fields[0] if name == "image" else Field(name) for name in dict.fromkeys(columns)]
    elif not (server or os.environ.get("FEEDLINE_SERVER")):
        fields = _fields_for_all_columns(source, show)
    recipe = Recipe(source, tuple(fields), batch_size or _DEFAULT_BATCH_SIZE, on_error="skip")
    return recipe.replace(**{"error_budget": recipe.batch_size} | inputs.parse_values(settings))


def fetch_batch(
    recipe: Recipe, epoch: int, step: int, world_size: int, allow_ragged: bool, **options: Any
) -> tuple[Batch, Report]:
    """The batch, and a report with no fields or rows yet. `options` go to the `Loader`."""
    if recipe.gives_whole_samples:
        raise RecipeError("peek shows a recipe's fields. Add a field for each value to show.")
    batch_size = recipe.batch_size or 1
    recipe = recipe.replace(batch_size=batch_size)
    options["collate_fn"] = _collate_ragged if allow_ragged else None
    with Loader(recipe, start_epoch=epoch, world_size=world_size, prefetch=0, **options) as loader:
        steps, samples = len(loader), loader.num_samples
        if not -steps <= step < steps:
            raise RecipeError(f"--step is {step}, but an epoch has only steps 0 to {steps - 1}.")
        step %= steps
        cursor = loader._start().schedule.cursor_after(epoch * steps + step)
        loader.load_state_dict({**loader.state_dict(), "used": cursor.used})
        batch = next(iter(loader))
        batch.epoch = epoch
        size, layout = len(batch.ids), loader._dataset_info().layout
        classes = loader.num_classes, loader.classes
        return batch, Report(epoch, step, steps, samples, size, *classes, layout)


def _collate_ragged(samples: list[Batch]) -> Batch:
    names = samples[0] if samples else ()
    fields = {name: stack_rows([sample[name] for sample in samples]) for name in names}
    ids = np.array([sample.ids for sample in samples], np.int64)
    mask = np.array([sample.mask for sample in samples], bool)
    return Batch(fields, ids, [sample.names for sample in samples], mask)


def _fields_for_all_columns(spec: Source, show: ShowProgress) -> list[Field]:
    """A field for each column of the source. Columns of images are decoded."""
    from feedline_loader.images.errors import detect_format, undecodable_error
    from feedline_server.cli.common.dataset import open_dataset

    with open_dataset(spec, show, keep_damaged=True) as data:
        ids = np.unique(np.linspace(0, data.source.count - 1, _SAMPLES_TRIED).astype(np.int64))
        columns = data.columns()
        rows = data.source.read(ids, columns)
    fields = []
    for name in columns:
        values = [value for row, value in enumerate(rows.columns[name]) if row not in rows.errors]
        blobs = [bytes(value) for value in values if isinstance(value, bytes | memoryview)]
        has_files = any(map(detect_format, blobs))
        if name == "image" and (has_files or not blobs):
            fields.append(Field(name, (ops.Decode(),)))
        elif has_files and len(blobs) < len(values):
            _warn(f"{name!r} is not shown: some samples have no image in it")
        elif has_files:
            fields.append(Field(name, (ops.Decode(),)))
        elif any(map(_is_ragged_sequence, values)):
            _warn(f"{name!r} is not shown: it is a ragged sequence in some samples")
        else:
            is_text = bool(blobs) or any(isinstance(value, str) for value in values)
            fields.append(Field(name, default="" if is_text else ()))
            if name == "image":
                _warn(f"'image' is shown as bytes, since it is {undecodable_error(blobs[0])}")
    if not fields:
        raise SourceError("The samples have no column that can be shown without a recipe.")
    return fields


def _is_ragged_sequence(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, np.ndarray) for item in value)


def _warn(message: str) -> None:
    warnings.warn(message, FeedlineWarning, stacklevel=2)
