"""The sources that a recipe can read its samples from."""

from feedline_protocol.sources import (
    COCO,
    VOC,
    YOLO,
    Arrays,
    Auto,
    BoxTable,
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
    "COCO",
    "VOC",
    "YOLO",
    "Arrays",
    "Auto",
    "BoxTable",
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
