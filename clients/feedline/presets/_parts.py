"""What the presets share."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from feedline_protocol import ops
from feedline_protocol.errors import FeedlineWarning, RecipeError
from feedline_protocol.ops.values import DType
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import Auto, BaseSource, Folder, ListFile, Source, TFRecord

SourceLike = Source | str | os.PathLike[str]
ImageType = Literal["float32", "float16", "uint8"]
ImageLayout = Literal["CHW", "HWC"]
PerChannel = float | tuple[float, ...]


def as_source(source: SourceLike) -> Source:
    if isinstance(source, str | os.PathLike):
        return Auto(os.fspath(source))
    if not isinstance(source, BaseSource):
        raise RecipeError(
            f"source must be a path or an object from feedline.sources, but is a "
            f"{type(source).__name__}. For a list of image paths use Items(paths, labels), and "
            "for a list of shards TFRecord(paths)."
        )
    return source


def to_tensor(
    mean: PerChannel, std: PerChannel, dtype: ImageType, layout: ImageLayout
) -> tuple[ops.Op, ...]:
    """uint8 pixels are left as they are, for the trainer to normalize."""
    cast = ops.Cast(dtype)
    normalize = () if cast.dtype == "uint8" else (ops.Normalize(mean, std),)
    if normalize and np.max(normalize[0].mean, initial=0) > 1:
        warnings.warn(
            f"mean={mean} is above the brightest pixel: mean and std are for pixels from 0 to 1. "
            "Divide both by 255.",
            FeedlineWarning,
            stacklevel=3,
        )
    return (*normalize, ops.Layout(layout), cast)


def label_field(offset: int = 0, dtype: DType | None = None) -> Field:
    """Left out of the batches of unlabelled data."""
    steps: list[ops.Op] = [ops.Offset(offset)] if offset else []
    return Field("label", (*steps, ops.Cast(dtype)) if dtype else tuple(steps), optional=True)


def recipe(source: SourceLike, fields: Sequence[Field], /, **options: Any) -> Recipe:
    for kind in (Folder, ListFile, TFRecord):
        if misplaced := options.keys() & set(kind.__struct_fields__):
            name = min(misplaced)
            raise RecipeError(
                f"{name}= belongs to the source, and not to this preset. In place of the path, "
                f"pass one such as sources.{kind.__name__}(path, {name}=...)."
            )
    # These two come first, since whether the source and the ops are valid depends on them.
    batch_size, shuffle = options.get("batch_size"), options.get("shuffle", False)
    return Recipe(as_source(source), tuple(fields), batch_size, shuffle).replace(**options)


TRAINING: dict[str, Any] = {"shuffle": True, "last_batch": "drop", "on_error": "replace"}
