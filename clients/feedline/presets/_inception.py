"""Inception's preprocessing, over one side of a held-out split."""

import os
from typing import Any, Literal

import msgspec

from feedline.presets._parts import SourceLike, as_source, label_field, recipe
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import Auto, Items, ListFile, Source, Split


def inception(
    source: SourceLike,
    *,
    batch_size: int | None,
    split: Literal["train", "test"] = "train",
    test_rate: float = 0.2,
    split_seed: int = 0,
    height: int = 299,
    width: int = 299,
    channels: Literal[1, 3] = 3,
    root: str | os.PathLike[str] | None = None,
    seed: int = 0,
    **options: Any,
) -> Recipe:
    """The central 87.5%, resized as TensorFlow 1 does, from -1 to 1 in HWC; int32 labels.

    `int(test_rate * count)` samples, chosen by `split_seed` alone, are the test split. Both splits
    are shuffled, and under a loader's `repeat=` their batches span epochs. `root` is what the
    list's paths are relative to, by default the list's folder.
    """
    image = (
        ops.Decode(channels, exif=False),
        ops.CentralFraction(0.875),
        ops.Resize((height, width), "bilinear_tf1"),
        ops.Normalize(0.5, 0.5),
    )
    policy = {
        "shuffle": True,
        "last_batch": "wrap",
        "on_error": "replace" if split == "train" else "raise",
    }
    part = _part_of(as_source(source), Split(split, test_rate, split_seed), root)
    fields = [Field("image", image), label_field(dtype="int32")]
    return recipe(part, fields, batch_size=batch_size, seed=seed, **(policy | options))


def _part_of(source: Source, split: Split, root: str | os.PathLike[str] | None) -> Source:
    if source.split is not None:
        raise RecipeError(
            "The source has a split already. Leave it out, and pass split=, test_rate= and "
            "split_seed= to presets.inception."
        )
    settings: dict[str, Any] = msgspec.structs.asdict(source) | {"split": split}
    if root is None:
        return type(source)(**settings)
    if not isinstance(source, Auto | ListFile | Items):
        raise RecipeError(
            f"root= is for a list of paths, but the source is a {type(source).__name__}. "
            "Leave it out."
        )
    kind = Items if isinstance(source, Items) else ListFile
    settings["root"] = root
    return kind(**settings)
