"""The sources that a recipe can read its samples from."""

from feedline_protocol.sources import (
    Auto,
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
    "Auto",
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
