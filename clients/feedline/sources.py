"""Where a recipe's samples come from."""

from feedline_protocol.sources import Auto, Folder, Items, ListFile, Mix, Source, Split, TFRecord

__all__ = ["Auto", "Folder", "Items", "ListFile", "Mix", "Source", "Split", "TFRecord"]
