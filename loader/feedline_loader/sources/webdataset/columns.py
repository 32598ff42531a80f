"""Which members each column is read from, including the columns `image`, `mask` and `label`."""

from typing import NamedTuple

import numpy as np

from feedline_loader.sources.files.names import is_image_name
from feedline_loader.sources.webdataset.index import MemberIndex
from feedline_loader.sources.webdataset.values import is_json, is_text, json_dtype
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import WebDataset

KEY_COLUMN = "__key__"
DEFAULT_LABEL_COLUMNS = ("cls", "json.label")

_MASK_NAMES = ("mask", "seg")
_MAX_LISTED = 100
_FOLDER_ADVICE = ". If the tar holds ordinary folders of images, read it with Folder(...)"


class Origin(NamedTuple):
    extensions: tuple[str, ...]
    """No sample has more than one of them."""
    json_path: str = ""

    @property
    def name(self) -> str:
        return " or ".join(self.extensions) + (self.json_path and f".{self.json_path}")


class Columns:
    def __init__(self, spec: WebDataset, index: MemberIndex) -> None:
        self._spec, self._index = spec, index
        extensions = sorted(index.metadata.extensions)
        self._stored = {extension: Origin((extension,)) for extension in extensions}
        for extension in filter(is_json, extensions):
            for name in index.metadata.json_kinds:
                if name.startswith(prefix := f"{extension}."):
                    self._stored.setdefault(name, Origin((extension,), name.removeprefix(prefix)))
        pictures = [e for e in extensions if is_image_name(f".{e}") or e in ("img", "image")]
        masks = [name for name in pictures if name.partition(".")[0] in _MASK_NAMES]
        self._images = [name for name in pictures if name not in masks]
        # `jpg` is the image even if there are others beside it, such as `depth.png`.
        plain = [name for name in self._images if "." not in name]
        label = next(filter(index.labels, DEFAULT_LABEL_COLUMNS), None)
        origins = {
            "image": self._named("image")
            if spec.image_key
            else self._one_of(plain or self._images),
            "mask": self._one_of(masks),
            "label": self._named("label") if spec.label_key else self._stored.get(label or ""),
        }
        self.aliases = {name: origin for name, origin in origins.items() if origin}

    def get(self, column: str) -> Origin | None:
        return self.aliases.get(column) or self._stored.get(column)

    def names(self) -> list[str]:
        """Each value once: a JSON member with an object is listed as the values inside it."""
        hidden = {name for origin in self.aliases.values() for name in origin.name.split(" or ")}
        for name, origin in self._stored.items():
            if origin.json_path:
                hidden.add(name.rpartition(".")[0])
        others = (name for name in self._stored if name not in hidden)
        return list(dict.fromkeys([*self.aliases, *others, KEY_COLUMN]))

    def dtypes(self) -> dict[str, str]:
        """The type of each column of text or of JSON values."""
        kinds = self._index.metadata.json_kinds
        return {
            name: json_dtype(kinds[origin.name]) if origin.json_path else "str"
            for name, origin in self._stored.items()
            if is_text(origin.extensions[0])
        }

    def describe(self) -> str:
        parts = [f"The {name} is {origin.name}." for name, origin in self.aliases.items()]
        total = self._index.count
        counts = (
            name if count == total else f"{name} (in {count:,} of {total:,} samples)"
            for name, count in sorted(self._index.metadata.extensions.items())
        )
        return " ".join([f"WebDataset shards with the extensions {', '.join(counts)}.", *parts])

    def missing_error(self, column: str, option: str = "") -> SourceError:
        title = self._index.shards.title
        if column == "image" and self._images:
            return SourceError(
                f"The samples of {title} have several images ({', '.join(self._images)}). Choose "
                f"one with WebDataset(..., image_key={self._images[0]!r}){_FOLDER_ADVICE}"
            )
        names = [*self._stored, KEY_COLUMN]
        listed = ", ".join(map(repr, names[:_MAX_LISTED]))
        if len(names) > _MAX_LISTED:
            listed += f" and {len(names) - _MAX_LISTED} more"
        advice = _FOLDER_ADVICE if column in ("label", "path") else ""
        option = option or (column if column in ("image", "label") else "")
        hint = f"WebDataset(..., {option}_key=...)" if option else "Field(..., column=...)"
        return SourceError(
            f"There is no column {column!r} in {title}. The columns are {listed}. "
            f"Name one of them with {hint}{advice}"
        )

    def _named(self, alias: str) -> Origin:
        """The column that an option names. "jpg;png" is whichever extension a sample has."""
        key = getattr(self._spec, f"{alias}_key")
        if origin := self._stored.get(key):
            return origin
        found = [name for name in key.split(";") if name in self._index.metadata.extensions]
        if not found or alias == "label":
            raise self.missing_error(key, alias)
        if not (origin := self._one_of(list(dict.fromkeys(found)))):
            raise SourceError(
                f"Some samples of {self._index.shards.title} have more than one of "
                f"image_key={key!r}. Name only the one that is the image"
            )
        return origin

    def _one_of(self, extensions: list[str]) -> Origin | None:
        """None if there are no extensions, or if a sample has two of them."""
        if len(extensions) > 1:
            has_any = np.zeros(self._index.count, bool)
            for extension in extensions:
                has_any |= self._index.has(extension)
            counts = self._index.metadata.extensions
            if np.count_nonzero(has_any) < sum(counts[name] for name in extensions):
                return None
        return Origin(tuple(extensions)) if extensions else None
