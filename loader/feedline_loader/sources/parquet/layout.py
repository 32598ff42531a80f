"""Which columns hold the images, the labels and the masks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from feedline_loader.sources.files.columns import position_of
from feedline_loader.sources.files.names import is_image_name
from feedline_loader.sources.parquet.index import ParquetIndex
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import Parquet

_IMAGE_NAMES = ("img", "jpg", "jpeg", "png", "webp", "pixel_values", "image_bytes", "image_data")
_PATH_NAMES = ("path", "file", "file_name", "filename", "file_path", "filepath", "image_path")
_LABEL_NAMES = ("labels", "class", "cls", "class_id", "class_name", "category", "target")
_MASK_NAMES = ("masks", "mask_path", "segmentation", "segmentation_mask", "annotation")
# A web address, or an image in Base64.
_NO_PATH = re.compile(r"https?://|data:|[A-Za-z0-9+/]{256}")
_MAX_COLUMNS_LISTED = 100
_MAX_CHECKSUM_BYTES = 100


@dataclass
class Layout:
    """Maps `image`, `label` and `mask` to columns of the files, where only one column fits."""

    title: str
    names: list[str]
    """The columns as users name them. A struct of `bytes` and `path` goes by its own name."""
    image_structs: set[str]
    roles: dict[str, str] = field(default_factory=dict)
    ambiguous: dict[str, list[str]] = field(default_factory=dict)

    def choose(self, role: str, given: str | None, *candidates: Sequence[str]) -> None:
        """`candidates` are lists of columns. The first list that has any column decides."""
        if given is not None:
            if (position := position_of(given, self.names)) is None:
                raise SourceError(f"{self.describe_missing(given)}. Correct {role}_column=")
            self.roles[role] = self.names[position]
            return
        free = ([name for name in names if name not in self.roles.values()] for names in candidates)
        if len(found := next(filter(None, free), [])) == 1:
            self.roles[role] = found[0]
        elif found:
            self.ambiguous[role] = found

    def describe_missing(self, column: str) -> str:
        if found := self.ambiguous.get(column):
            return f"{self.title} has several columns that may hold the {column}s: {_listed(found)}"
        return f"{self.title} has no column {column!r}. It has {_listed(self.names)}"


def find_layout(spec: Parquet, index: ParquetIndex, first_value: Callable[[str], object]) -> Layout:
    """`first_value` reads a column's first row."""
    leaves = index.leaves
    structs = [
        name.removesuffix(".bytes")
        for name in leaves
        if name.endswith(".bytes") and name.removesuffix("bytes") + "path" in leaves
    ]
    names = [
        name[:-6] if name[:-6] in structs and name[-6:] == ".bytes" else name for name in leaves
    ]
    layout = Layout(index.shards.title, names, set(structs))
    single = {name: leaf for name, leaf in leaves.items() if not leaf.depth and name in names}
    structs = [name for name in structs if not leaves[f"{name}.path"].depth]
    encoded = structs + [name for name, leaf in single.items() if leaf.is_bytes]
    text = [name for name, leaf in single.items() if leaf.is_text and name[:-5] not in structs]

    def named(columns: Sequence[str], *wanted: str) -> list[str]:
        return [name for name in columns if name.lower() in wanted]

    # Text is taken for paths only in a table without images, where it cannot be their old names.
    firsts = {} if structs else {name: str(first_value(name)) for name in text}
    may_be_paths = [name for name, value in firsts.items() if not _NO_PATH.match(value)]
    paths = [name for name in may_be_paths if is_image_name(firsts[name])]
    for role in ("image", "label", "mask"):
        if given := getattr(spec, f"{role}_column"):
            layout.choose(role, given)
    files = encoded + paths
    if "mask" not in layout.roles:
        masks = [name for name in named(files, *_MASK_NAMES, "label") if len(files) > 1]
        layout.choose("mask", None, named(files, "mask"), masks)
    if "image" not in layout.roles:
        by_name = named(encoded, "image"), named(encoded, *_IMAGE_NAMES)
        as_paths = named(paths, "image"), paths, named(may_be_paths, "image", *_PATH_NAMES)
        large = [n for n in encoded if n in structs or _mean_bytes(index, n) > _MAX_CHECKSUM_BYTES]
        layout.choose("image", None, *by_name, structs, large, *as_paths, encoded)
    if "label" not in layout.roles:
        usable = [n for n, v in leaves.items() if v.depth <= 1 and (v.is_number or v.is_text)]
        class_labels = [name for name in usable if leaves[name].classes and "." not in name]
        layout.choose(
            "label", None, named(usable, "label"), class_labels, named(usable, *_LABEL_NAMES)
        )
    for role in ("image", "mask"):
        if (name := layout.roles.get(role)) and name not in encoded + text + list(structs):
            raise SourceError(
                f"The column {name!r} of {layout.title} holds neither encoded images nor paths. "
                f"Correct {role}_column="
            )
    return layout


def _mean_bytes(index: ParquetIndex, column: str) -> float:
    return index.sizes[column].total_bytes / index.count


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_COLUMNS_LISTED
    return ", ".join(map(repr, names[:_MAX_COLUMNS_LISTED])) + f" and {more} more" * (more > 0)
