"""Where samples come from. A source has named columns, which a recipe's fields read."""

import datetime
import os
import re
import reprlib
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from feedline_protocol.arrays import ArrayArgument, as_array
from feedline_protocol.code import Code, CodeArgument, Pickled, as_code
from feedline_protocol.errors import RecipeError
from feedline_protocol.sampling import Weight
from feedline_protocol.spec import Name, NonNegative, Probability, Seed, Spec, bools_to_ints

_PLACEHOLDER = re.compile(r"\{[^{}:!]+(:0[0-9]{1,2}d?)?\}")


class Split(Spec, frozen=True):
    """One part of a random train/test split. Pass it to a source as `split=`.

    "test" is `int(test_rate * count)` samples, chosen by `seed` alone. "train" is the rest.

    stratify: Give the test part its share of each class, or of each value of the named column.
    group: Keep the samples that share a value of this column, such as a patient, in one part.
    folds, fold: Cross-validation, in place of `test_rate`. "test" is the fold `fold`, from 0.
    stable: Assign each sample by its name, or by its group, so that added samples move no others.
    """

    _rules: ClassVar = {
        "stratify": "must be True, False or the name of a column",
        "group": "must be the name of a column",
        "folds": "must be a whole number from 2 up",
    }

    part: Literal["train", "test"]
    test_rate: Probability | None = None
    seed: Seed = 0
    stratify: bool | Name = False
    group: Name | None = None
    folds: Annotated[int, msgspec.Meta(ge=2)] | None = None
    fold: NonNegative = 0
    stable: bool = False

    @property
    def reads_data(self) -> bool:
        """Whether the parts depend on the samples' names or columns, besides their number."""
        return bool(self.stratify or self.group or self.stable)

    def check(self) -> None:
        if self.folds is None:
            if self.fold:
                self.refuse("folds", "must give the number of folds when there is a fold")
            if self.test_rate is None:
                self.refuse("test_rate", "must be a share such as 0.2, unless there are folds")
        elif self.fold >= self.folds:
            self.refuse("fold", f"must be from 0 to {self.folds - 1}")
        elif self.test_rate is not None and abs(self.test_rate * self.folds - 1) > 0.1:
            self.refuse("test_rate", f"must be left out or be 1/{self.folds}, the share of a fold")
        if self.stable and self.stratify:
            raise RecipeError(
                "Split: stable and stratify cannot be combined, because keeping exact shares would "
                "move samples when others are added. A stable split gives each class about its "
                "share already. Leave one of them out."
            )
        if self.group is not None and self.group == self.stratify:
            self.refuse("stratify", "must be another column than group, which is never divided")

    def empty_error(self, samples: str) -> RecipeError:
        """The error for a part with no samples. `samples` says how many were split."""
        setting = (
            f"fold {self.fold} of {self.folds}" if self.folds else f"test_rate={self.test_rate}"
        )
        remedy = "Use fewer folds" if self.folds else "Change test_rate"
        return RecipeError(f"The {self.part} split of {samples} is empty at {setting}. {remedy}.")


class BaseSource(Spec, frozen=True, kw_only=True, tag_field="type"):
    """The keywords that every source takes.

    `split` keeps one part of a train/test split. `classes` lists the class names in label order; by
    default they are the names found in the data, sorted. `keep_classes` keeps only the samples of
    these classes, given by name or label, and numbers the classes from 0 in that order.
    """

    split: Split | None = None
    classes: tuple[str, ...] | None = None
    keep_classes: tuple[int | str, ...] | None = None

    def __post_init__(self) -> None:
        # The order of a set of strings differs between processes, and would change the labels.
        for name in ("classes", "keep_classes"):
            if isinstance(value := getattr(self, name), set | frozenset):
                ordered = sorted(value, key=lambda item: (isinstance(item, str), item))
                msgspec.structs.force_setattr(self, name, ordered)
        super().__post_init__()

    def check(self) -> None:
        kept = self.keep_classes
        if kept is not None and not 0 < len(set(kept)) == len(kept):
            self.refuse("keep_classes", "must hold at least one class, without duplicates")
        if self.classes is not None and not 0 < len(set(self.classes)) == len(self.classes):
            self.refuse("classes", "must hold at least one name, without duplicates")


class Auto(BaseSource, frozen=True, tag="auto"):
    """A path whose format the server detects, from its name and its first bytes."""

    path: Name


def paths_to_sources(value: Any) -> Any:
    """Replace a bare path with an `Auto` source, also inside a list."""
    if isinstance(value, list):
        return [paths_to_sources(item) for item in value]
    return Auto(value) if isinstance(value, str) else value


class Folder(BaseSource, frozen=True, tag="folder"):
    """Images in one folder per class, in torchvision's order. Columns: `image`, `label`, `path`.

    `path` may also be a zip or tar archive, or a folder inside one, such as "photos.zip/train".
    `masks` is a folder with the same layout, and adds the column `mask`. A mask's file name is its
    image's stem followed by `mask_suffix`, such as "_mask".
    """

    path: Name
    masks: Name | None = None
    mask_suffix: str = ""

    def check(self) -> None:
        super().check()
        if "\0" in self.mask_suffix or "/" in self.mask_suffix:
            self.refuse("mask_suffix", "must not contain '/' or a NUL character")


class ListFile(BaseSource, frozen=True, tag="list"):
    """A table with a row for each image: CSV, TSV, space-separated text or JSON Lines.

    Columns: `image`, `label`, `path`, and each other column of the table in its own type.

    Options left at None are detected from the file. Paths are relative to `root`, by default the
    list's folder. A space as `delimiter` matches any run of white space. `header` says whether the
    first line after `skip_lines` names the columns.

    The `_column` options take a name in the header, a position from 0, or -1 for the last column.
    `label_column` may list several columns, or be `()` for no labels. `label_separator` splits the
    labels within one column. `mask_column` holds the paths of masks, and adds the column `mask`.

    `path_template` builds the path from columns, as in "train/{breed}/{id}.jpg" or "{0:06}.jpg".
    `label_from` takes the label from the name of the image's folder, or from the first word of the
    label's cell. `missing_label` is the value of an empty label cell.
    """

    path: Name
    root: str | None = None
    encoding: Name = "utf-8"
    delimiter: Literal[",", ";", "\t", " ", "|"] | None = None
    skip_lines: NonNegative = 0
    header: bool | None = None
    path_column: int | str | None = None
    label_column: int | str | tuple[int | str, ...] | None = None
    label_type: Literal["int", "float", "name"] | None = None
    label_separator: Name | None = None
    mask_column: int | str | None = None
    path_template: Name | None = None
    label_from: Literal["folder", "first_word"] | None = None
    missing_label: int | float | Name | None = None

    def check(self) -> None:
        super().check()
        try:
            "".encode(self.encoding)
        except LookupError:
            self.refuse("encoding", "must be a text encoding that Python knows, such as 'cp1252'")
        if isinstance(self.path_column, int) and self.path_column < -1:
            self.refuse("path_column", "must be a position from 0, or -1 for the last")
        if self.path_template is not None:
            literal, count = _PLACEHOLDER.subn("", re.sub(r"\{\{|\}\}", "", self.path_template))
            if not count or set(literal) & set("{}\0"):
                self.refuse("path_template", "must name columns, as in '{id}.jpg' or '{0:06}.jpg'")
            if self.path_column is not None:
                self.refuse("path_column", "must be left out with path_template")
        if self.label_from == "folder" and self.label_column is not None:
            self.refuse("label_column", "must be left out with label_from='folder'")
        if isinstance(self.missing_label, str) and "\0" in self.missing_label:
            self.refuse("missing_label", "must not hold a NUL character")


def _plain_cell(value: Any) -> Any:
    """A value of a table as built-in types. NaN, and pandas' NA and NaT, become None."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":
        value = value.astype(str)  # `tolist` would turn NumPy's dates into nanoseconds.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value if value == value else None
    if isinstance(value, list | tuple | range):
        return [_plain_cell(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain_cell(item) for key, item in value.items()}
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | os.PathLike):
        return str(value)
    raise TypeError(type(value).__name__)


class Items(BaseSource, frozen=True, tag="items"):
    """Image paths and their labels, given as lists. Columns: `image`, `label`, `path`.

    A label is a number, a class name or a sequence of either, where True is 1 and False is 0.
    Relative paths start from `root`. `masks` has one path per image, and adds the column `mask`.
    `columns` adds more: it maps each name to a list or an array, or is a pandas DataFrame.
    """

    _converters: ClassVar = {"labels": bools_to_ints}

    paths: tuple[Name, ...]
    labels: tuple[int | float | str | tuple[int | float | str, ...], ...] | None = None
    root: str | None = None
    masks: tuple[Name, ...] | None = None
    columns: dict[Name, tuple[Any, ...]] | None = None

    def __post_init__(self) -> None:
        # Convert first, since a DataFrame would otherwise be taken for an array of rows.
        if self.columns is not None and hasattr(self.columns, "items"):
            try:
                columns = _plain_cell(dict(self.columns.items()))
            except TypeError as error:
                self.refuse("columns", f"must hold numbers, text or lists of them, not {error}")
            msgspec.structs.force_setattr(self, "columns", columns or None)
        super().__post_init__()

    def __hash__(self) -> int:
        return hash(self.paths)  # The default would fail on the dict.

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
        for name, values in (self.columns or {}).items():
            if len(values) != len(self.paths):
                self.refuse(
                    "columns", f"must hold {len(self.paths)} values in {name!r}, as in paths"
                )


class TFRecord(BaseSource, frozen=True, tag="tfrecord"):
    """Shards of tf.train.Example. `path` is one or more files, globs or folders.

    Every feature is a column. The columns `image` and `label` are the features `image_key` and
    `label_key`, by default the keys that ImageNet's shards or TFDS use.
    """

    path: Name | tuple[Name, ...]
    image_key: Name | None = None
    label_key: Name | None = None


class WebDataset(BaseSource, frozen=True, tag="webdataset"):
    """Tar shards in which the files that share a name are one sample.

    `path` is one or more files, folders, globs or brace patterns such as "train-{000..099}.tar".
    Every extension is a column, and "json.width" is a value inside the JSON. The columns `image`
    and `label` are `image_key` and `label_key`: by default the sample's image, and "cls" or else
    "json.label".
    """

    path: Name | tuple[Name, ...]
    image_key: Name | None = None
    label_key: Name | None = None


class Parquet(BaseSource, frozen=True, tag="parquet"):
    """Parquet files, which the server reads with the `parquet` extra.

    `path` is one or more files, folders, globs or brace patterns. Every column of the files is a
    column, and "objects.bbox" is a value inside a struct. The columns `image`, `label` and `mask`
    are those that the `_column` options name, by default the only ones that fit.

    An image is stored as bytes, as a path, or as Hugging Face's struct of both. Relative paths
    start from `root`, by default the files' folder.
    """

    path: Name | tuple[Name, ...]
    image_column: Name | None = None
    label_column: Name | None = None
    mask_column: Name | None = None
    root: str | None = None


def _path_of_arrays(value: Any) -> Any:
    if value is None or isinstance(value, str | os.PathLike):
        return value and os.fspath(value)
    raise RecipeError(
        f"Arrays: path must name an .npy or .npz file, but is a {type(value).__name__}. Pass "
        "arrays by keyword, as in Arrays(image=x, label=y)."
    )


class Arrays(BaseSource, frozen=True, tag="arrays"):
    """NumPy arrays with a row for each sample. Columns: `image`, which holds pixels, and `label`.

    `path` is an .npy file of images, or an .npz file, whose other arrays are columns too. `image`,
    `label` and `mask` each take the name of an array in `path`, an .npy file, or an array in
    memory, which needs a private server. Those left out are found in `path` by their names.
    `channels_first` is needed only if the shape of the images does not show it.
    """

    _raw_converters: ClassVar = {
        "path": _path_of_arrays,
        **dict.fromkeys(("image", "label", "mask"), as_array),
    }

    path: Name | None = None
    image: ArrayArgument = None
    label: ArrayArgument = None
    mask: ArrayArgument = None
    channels_first: bool | None = None

    def check(self) -> None:
        super().check()
        if self.path is None and self.image is None:
            self.refuse("image", "must be given if there is no path")


def _as_dataset(value: Any) -> Code:
    kind = type(value)
    if isinstance(value, Pickled) or (hasattr(kind, "__getitem__") and hasattr(kind, "__len__")):
        return as_code(value)
    raise RecipeError(
        'Dataset: dataset must be an object with __getitem__ and __len__, or "module:factory", '
        f"but is {reprlib.repr(value)}."
    )


class Dataset(BaseSource, frozen=True, tag="dataset"):
    """Any object with `__len__` and `__getitem__`. It runs in the server's worker processes.

    `dataset` is the object, which needs a private server, or "module:factory". A recipe with no
    fields gives the samples as they are. Otherwise the columns are a sample's keys or positions,
    as in "1.boxes". The first two items of a tuple are also `image` and `label`.
    """

    _raw_converters: ClassVar = {"dataset": _as_dataset}

    dataset: CodeArgument


class BoxSource(BaseSource, frozen=True, kw_only=True):
    """Images with boxes, for `presets.detection`.

    Columns: `image`, `path`, `image_id`, `annotated_size`, and for each box `boxes`, `label`,
    `iscrowd` and `difficult`. `keep_empty` keeps the images that have no boxes. `keep_classes`
    keeps the boxes of those classes, and the images that have such a box.
    """

    keep_empty: bool = True


class COCO(BoxSource, frozen=True, tag="coco"):
    """A JSON file in COCO's format. Labels count the categories from 0, in the order of their ids.

    `images` is the folder that the file names are relative to. `keep_crowd` keeps the boxes that
    are flagged `iscrowd`. More columns for each box: `category_id` and `area`.
    """

    annotations: Name
    images: Name | None = None
    keep_crowd: bool = True


class VOC(BoxSource, frozen=True, tag="voc"):
    """A folder in Pascal VOC's layout, with an XML file for each image.

    `image_set` names a list in ImageSets/Main, or is None for all images. `one_based` says that the
    first pixel is 1. `keep_difficult` keeps the boxes that are flagged `difficult`.
    """

    root: Name
    image_set: Name | None = "train"
    one_based: bool = True
    keep_difficult: bool = True


class YOLO(BoxSource, frozen=True, tag="yolo"):
    """One `part` of the data set in a YOLO YAML file. `root` replaces the file's `path`."""

    path: Name
    part: Name = "train"
    root: Name | None = None


class BoxTable(BoxSource, frozen=True, tag="box_table"):
    """A table with a row for each box. An image with no boxes has a row with empty coordinates.

    `box_columns` names four columns, or one that holds lists. `box_format` says what the numbers
    are: two corners, a corner and the size, or the centre and the size. Both are detected from
    usual headings. `label_column=()` gives all boxes one class. The other options are `ListFile`'s.
    """

    path: Name
    root: str | None = None
    box_columns: tuple[int | str, ...] | None = None
    box_format: Literal["xyxy", "xywh", "cxcywh"] | None = None
    label_column: int | str | tuple[int | str, ...] | None = None
    path_column: int | str | None = None
    path_template: Name | None = None
    encoding: Name = "utf-8"
    delimiter: Literal[",", ";", "\t", " ", "|"] | None = None
    skip_lines: NonNegative = 0
    header: bool | None = None

    def check(self) -> None:
        super().check()
        if self.box_columns is not None and len(set(self.box_columns)) not in (1, 4):
            self.refuse("box_columns", "must name one column or four")


# How a bare path is recognized. `presets.detection` must choose its fields before any server has
# seen the path, so the client and the server both use these.
VOC_FOLDERS = ("Annotations", "JPEGImages")
BOX_SOURCE_BY_SUFFIX: dict[str, Any] = {
    ".json": COCO,
    ".yaml": YOLO,
    ".yml": YOLO,
    ".csv": BoxTable,
    ".tsv": BoxTable,
}

_Files = Auto | Folder | ListFile | Items | COCO | VOC | YOLO | BoxTable
_Unmixed = _Files | TFRecord | WebDataset | Parquet | Arrays | Dataset


class Mix(BaseSource, frozen=True, tag="mix"):
    """Several sources joined in order. The added column `source` is each sample's source index.

    `weights` gives each source's share of an epoch. Without weights, every sample appears once.
    A bare path among `sources` means `Auto(path)`.
    """

    _converters: ClassVar = {"sources": paths_to_sources}

    sources: tuple[_Unmixed, ...]
    weights: tuple[Weight, ...] | None = None

    def check(self) -> None:
        super().check()
        if not self.sources:
            self.refuse("sources", "must hold at least one source")
        if self.split is not None:
            self.refuse("split", "must be set on the individual sources")
        weights = self.weights
        if weights is not None and (len(weights) != len(self.sources) or not any(weights)):
            self.refuse("weights", "must hold one number per source, and not only zeros")


Source = _Unmixed | Mix
