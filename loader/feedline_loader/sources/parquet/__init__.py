"""Parquet files. Only this module and `format` may be imported without pyarrow.

`index` scans the footers, `schema` names the columns and `layout` picks the images and labels among
them. `chunks` reads one column of one row group through `cache`, and `values` converts it.
"""

import importlib.util

from feedline_loader.sources.base import Source, SourceContext
from feedline_protocol.errors import MissingExtraError
from feedline_protocol.sources import Parquet


def open_parquet(spec: Parquet, context: SourceContext) -> Source:
    if importlib.util.find_spec("pyarrow") is None:
        raise MissingExtraError.for_feature("Reading Parquet files", "parquet")
    from feedline_loader.sources.parquet.path_table import open_path_table
    from feedline_loader.sources.parquet.source import ParquetSource

    source = ParquetSource(spec, context)
    return open_path_table(source, spec, context) or source
