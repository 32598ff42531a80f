"""Every sample's class, which a client needs to balance them."""

import numpy as np

from feedline_loader.sources.base import Source, SourceContext
from feedline_loader.sources.index_cache import cached_arrays
from feedline_protocol.errors import RecipeError
from feedline_protocol.framing import text_of
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import NO_LABEL

_ROWS_A_READ = 256


def all_labels(source: Source, origin: object, context: SourceContext) -> bytes:
    """Little-endian int64. TFRecord has to be read whole for them, so they are kept on disk.

    `origin` is what describes the source, since that says where a label comes from.
    """
    source.require("label")
    key = f"labels 1 {source.listing_digest} {source.content_digest} {origin}"
    arrays = cached_arrays(context.cache_dir, key, lambda: {"labels": _read(source, context)})
    return arrays["labels"].astype("<i8").tobytes()


def _read(source: Source, context: SourceContext) -> Ids:
    labels = np.full(source.count, NO_LABEL)
    for first in range(0, source.count, _ROWS_A_READ):
        context.progress("Reading labels", first, source.count)
        ids = np.arange(first, min(first + _ROWS_A_READ, source.count))
        rows = source.read(ids, ["label"])
        column = rows.columns["label"]
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind == "i":
            labels[ids] = column
            continue
        for row, label in enumerate(column):
            if row in rows.errors or label is None:
                continue
            if np.size(label) != 1 or np.asarray(label).dtype.kind != "i":
                name = text_of(source.names(ids[row : row + 1])[0])
                raise RecipeError(
                    f'weights="balanced" needs one whole number as each label, but {name!r} has '
                    f"{label!r:.80}. Give Sampling a weight for each sample."
                )
            labels[first + row] = np.asarray(label).item()
    return labels
