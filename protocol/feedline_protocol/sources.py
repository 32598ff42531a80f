"""Where samples come from. A source has named columns, which a recipe's fields read."""

from typing import Literal

from feedline_protocol.sampling import Weight
from feedline_protocol.spec import Name, NonNegative, Probability, Seed, Spec


class Split(Spec, frozen=True):
    """`int(test_rate * count)` samples, chosen by `seed` alone, are "test"; the rest "train"."""

    part: Literal["train", "test"]
    test_rate: Probability
    seed: Seed = 0


class BaseSource(Spec, frozen=True, kw_only=True, tag_field="type"):
    split: Split | None = None
    classes: tuple[str, ...] | None = None
    """The class names in label order, in place of the sorted names found in the data."""

    def check(self) -> None:
        if self.classes is not None and not 0 < len(set(self.classes)) == len(self.classes):
            self.refuse("classes", "must hold at least one name, and none twice")


class Auto(BaseSource, frozen=True, tag="auto"):
    """A path whose kind the server works out: a folder of images, a list file or TFRecord."""

    path: Name


class Folder(BaseSource, frozen=True, tag="folder"):
    """One folder a class, in torchvision's order. Columns: `image`, `label`, `path`."""

    path: Name
    masks: Name | None = None
    """A folder of the same layout, whose files of the same stems are the column `mask`."""
    mask_suffix: str = ""
    """What a mask's stem has at its end besides, such as "_mask"."""

    def check(self) -> None:
        super().check()
        if "\0" in self.mask_suffix or "/" in self.mask_suffix:
            self.refuse("mask_suffix", "must be part of a file's name")


class ListFile(BaseSource, frozen=True, tag="list"):
    """A text file with a path and its labels on each line. Columns: `image`, `label`, `path`.

    An option left at None is worked out from the file.
    """

    path: Name
    root: str | None = None
    """What the paths in the list are relative to; by default the list's folder."""
    encoding: Name = "utf-8"
    delimiter: Literal[",", ";", "\t", " ", "|"] | None = None
    """A space stands for any run of white space."""
    skip_lines: NonNegative = 0
    header: bool | None = None
    """Whether the first line after `skip_lines` names the columns."""
    path_column: int | str | None = None
    """A name in the header, or a position from 0. The last is -1."""
    label_column: int | str | tuple[int | str, ...] | None = None
    """One or several names or positions. With `()` the list is unlabelled."""
    label_type: Literal["int", "float", "name"] | None = None
    label_separator: Name | None = None
    """What stands between several labels in one column."""
    mask_column: int | str | None = None
    """The name or position of the paths whose files are the column `mask`."""

    def check(self) -> None:
        super().check()
        try:
            "".encode(self.encoding)
        except LookupError:
            self.refuse("encoding", "must be a text encoding that Python knows, such as 'cp1252'")
        if isinstance(self.path_column, int) and self.path_column < -1:
            self.refuse("path_column", "must be a position from 0, or -1 for the last")


class Items(BaseSource, frozen=True, tag="items"):
    """Paths and labels held in the recipe itself. Columns: `image`, `label`, `path`."""

    paths: tuple[Name, ...]
    labels: tuple[int | float | str | tuple[int | float, ...], ...] | None = None
    root: str | None = None
    masks: tuple[Name, ...] | None = None
    """A path for each image. Their files are the column `mask`."""

    def check(self) -> None:
        super().check()
        if not self.paths:
            self.refuse("paths", "must hold at least one path")
        for parameter in ("paths", "masks"):
            if any("\0" in path for path in getattr(self, parameter) or ()):
                self.refuse(parameter, "must not hold a NUL character")
        if self.masks is not None and len(self.masks) != len(self.paths):
            self.refuse("masks", f"must hold one mask for each of the {len(self.paths)} paths")
        if self.labels is not None and len(self.labels) != len(self.paths):
            self.refuse("labels", f"must hold one label for each of the {len(self.paths)} paths")


class TFRecord(BaseSource, frozen=True, tag="tfrecord"):
    """Shards of tf.train.Example: files, globs or folders. Every feature is a column.

    The columns `image` and `label` stand for `image_key` and `label_key`, or else for the
    ImageNet or TFDS keys.
    """

    path: Name | tuple[Name, ...]
    image_key: Name | None = None
    label_key: Name | None = None


class Mix(BaseSource, frozen=True, tag="mix"):
    """Several sources as one, with their ids in this order. It adds the column `source`."""

    sources: tuple[Auto | Folder | ListFile | Items | TFRecord, ...]
    weights: tuple[Weight, ...] | None = None
    """Each source's share of an epoch. Without them, every sample comes once."""

    def check(self) -> None:
        super().check()
        if not self.sources:
            self.refuse("sources", "must hold at least one source")
        if self.split is not None:
            self.refuse("split", "belongs on each of the sources")
        weights = self.weights
        if weights is not None and (len(weights) != len(self.sources) or not any(weights)):
            self.refuse("weights", "must hold one number a source, and not only zeros")


Source = Auto | Folder | ListFile | Items | TFRecord | Mix
