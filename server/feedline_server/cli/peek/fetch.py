"""Fetching one batch for `feedline peek`, without making the batches before it."""

import os
import warnings
from typing import Any

import numpy as np

from feedline import Batch, Field, Loader, Recipe, ops
from feedline._sampling.sharding import ShardPlan
from feedline_protocol.columns import stack_rows
from feedline_protocol.errors import FeedlineWarning, RecipeError, SourceError
from feedline_protocol.sources import Source
from feedline_server.cli.common import inputs
from feedline_server.cli.common.terminal import ShowProgress
from feedline_server.cli.peek.report import Report

_DEFAULT_BATCH_SIZE = 16
_RECORDS_SAMPLED = 64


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
    inputs.reject_unused({k: v for k, v in settings.items() if k not in Recipe.__struct_fields__})
    fields = [Field("image", (ops.Decode(),)), Field("label", optional=True)]
    if columns:
        fields = [fields[0] if name == "image" else Field(name) for name in dict.fromkeys(columns)]
    elif not (server or os.environ.get("FEEDLINE_SERVER")):
        fields = _tfrecord_fields(source, show) or fields
    recipe = Recipe(source, tuple(fields), batch_size or _DEFAULT_BATCH_SIZE, on_error="skip")
    return recipe.replace(**{"error_budget": recipe.batch_size} | inputs.parse_values(settings))


def fetch_batch(
    recipe: Recipe, epoch: int, step: int, world_size: int, allow_ragged: bool, **options: Any
) -> tuple[Batch, Report]:
    """The batch, and a report with no fields or rows yet. `options` go to the `Loader`."""
    batch_size = recipe.batch_size or 1
    recipe = recipe.replace(batch_size=batch_size)
    options["collate_fn"] = _collate_ragged if allow_ragged else None
    with Loader(recipe, start_epoch=epoch, world_size=world_size, prefetch=0, **options) as loader:
        steps, samples = len(loader), loader.num_samples
        if not -steps <= step < steps:
            raise RecipeError(f"--step is {step}, but an epoch has only steps 0 to {steps - 1}.")
        step %= steps
        plan = ShardPlan(samples, batch_size, world_size, recipe.last_batch)
        loader.load_state_dict({**loader.state_dict(), "used": plan.used_after(step)})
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


def _tfrecord_fields(spec: Source, show: ShowProgress) -> list[Field]:
    """A field for each feature of TFRecord shards. Empty for any other kind of source."""
    from feedline_loader.images.errors import detect_format, undecodable_error
    from feedline_loader.sources.tfrecord.source import TFRecordSource
    from feedline_server.cli.common.dataset import open_dataset

    with open_dataset(spec, show, keep_damaged=True) as data:
        if not isinstance(source := data.source, TFRecordSource):
            return []
        columns = sorted(source.columns(), key=lambda name: name not in ("image", "label"))
        ids = np.unique(np.linspace(0, source.count - 1, _RECORDS_SAMPLED).astype(np.int64))
        rows = source.read(ids, columns)
    fields = []
    for name, column in rows.columns.items():
        values = [value for row, value in enumerate(column) if row not in rows.errors]
        blobs = [bytes(value) for value in values if isinstance(value, bytes | memoryview)]
        if any(value is None or _is_ragged_sequence(value) for value in values):
            _warn(f"{name!r} is not shown: it is missing or a ragged sequence in some records")
        elif any(map(detect_format, blobs)):
            fields.append(Field(name, (ops.Decode(),)))
        else:
            fields.append(Field(name))
            if name == "image" and blobs:
                _warn(f"'image' is shown as bytes, since it is {undecodable_error(blobs[0])}")
    if not fields:
        raise SourceError(
            "The records have no feature in common. Use a recipe whose fields have a default value."
        )
    return fields


def _is_ragged_sequence(value: Any) -> bool:
    return isinstance(value, list) and not all(isinstance(v, bytes | memoryview) for v in value)


def _warn(message: str) -> None:
    warnings.warn(message, FeedlineWarning, stacklevel=2)
