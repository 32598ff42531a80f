"""The sources that a recipe can read its samples from."""

from feedline_protocol.sources import (
    Arrays,
    Auto,
    Dataset,
    Folder,
    Items,
    ListFile,
    Mix,
    Parquet,
    Source,
    Split,
    TFRecord,
    WebDataset,
)

__all__ = [
    "Arrays",
    "Auto",
    "Dataset",
    "Folder",
    "Items",
    "ListFile",
    "Mix",
    "Parquet",
    "Source",
    "Split",
    "TFRecord",
    "WebDataset",
]
