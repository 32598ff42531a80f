"""`Folder`: one subfolder per class, in torchvision's order, or a flat folder with no labels."""

import os
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.files.folder_tree import StorageTree, Tree
from feedline_loader.sources.files.index import FileIndex, NameBuffer, build_index, cached_index
from feedline_loader.sources.files.labels import Labels, class_name_warnings, encode_class_names
from feedline_loader.sources.files.names import display_name, is_image_name, is_junk
from feedline_loader.sources.files.source import FileSource
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.versions import FileVersion
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import Folder

SCAN_VERSION = 4
"""Part of the cache key. Increase it when a scan gives other samples or warnings."""

_SPLIT_NAME = re.compile(r"(?i)(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?)(?![a-z])")
# Skipped files with these suffixes get a warning, because they are probably meant as samples.
_UNSUPPORTED_SUFFIXES = {"", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm"}
_LIST_NAME = re.compile(
    r"(?!readme|licen[cs]e|copying|citation).*\.(txt|csv|tsv|lst|jsonl?|parquet)", re.IGNORECASE
)
# Folders with such names hold the images of every class, as in `images_001` or `train_part2`.
_CONTAINER_NAME = re.compile(
    r"((images?|imgs?|jpe?g|photos|data|part|batch|train|val|test|masks|labels|annotations)"
    r"[-_ \d]*)+",
    re.IGNORECASE,
)
_SUBFOLDER_ADVICE = "Name one of them as the source, with masks= for a folder of masks"
_MAX_LISTS_NAMED = 3


def open_folder(spec: Folder, context: SourceContext) -> FileSource:
    path = context.locate(spec.path)
    real_path = context.roots.resolve(path)
    trees = [path] if spec.masks is None else [path, context.locate(spec.masks)]
    snapshot = context.roots.snapshot(
        *trees, progress=lambda count: context.progress("Listing objects", count, None)
    )
    versions: dict[bytes, FileVersion] = {}
    key, masks = f"folder {SCAN_VERSION} {path} {real_path} {spec.classes}", None
    if spec.masks is not None:
        mask_path = trees[1]
        real_masks = context.roots.resolve(mask_path)
        in_same_store = real_masks.parts[0] == real_path.parts[0]
        prefix = os.path.relpath(real_masks, real_path) if in_same_store else str(real_masks)
        masks = MaskFinder(StorageTree(mask_path, snapshot, versions), prefix, spec.mask_suffix)
        snapshot.stat(mask_path)  # Raises if the folder is missing.
        key += f" {mask_path} {real_masks} {spec.mask_suffix!r}"
    scan_context = replace(context, roots=snapshot)
    scanner = FolderScanner(StorageTree(path, snapshot, versions), scan_context, masks)
    index = cached_index(scan_context, key, lambda: scanner.scan(spec.classes, versions))
    return FileSource(scanner.title, real_path, index, context, trees, snapshot)


class FolderScanner:
    """Walks a tree to build its index."""

    def __init__(self, tree: Tree, context: SourceContext, masks: "MaskFinder | None") -> None:
        self.title = f"The folder {str(tree.top)!r}"
        self._tree, self._context, self._masks = tree, context, masks
        self._names = NameBuffer()
        self._first_non_image = self._first_unsupported = ""
        self._broken_links: list[str] = []
        self._lists: list[str] = []
        """The files beside the class folders that may hold labels."""
        self._inner_folders: list[str] = []
        """The folders inside the last class that has images, if they hold all of its images."""

    def scan(
        self, given_classes: tuple[str, ...] | None, versions: dict[bytes, FileVersion]
    ) -> FileIndex:
        folders, top_images = self._list("")
        # As in torchvision, the order of `classes` changes the labels, never the sample order.
        sizes = {display_name(folder): self._add_class(folder) for folder in sorted(folders)}
        labels, classes = None, given_classes
        if self._names.count:
            nonempty = [name for name, size in sizes.items() if size]
            codes = np.repeat(np.arange(len(nonempty)), [sizes[name] for name in nonempty])
            values, classes = encode_class_names(
                nonempty, codes, classes or tuple(sizes), lambda _: self.title
            )
            labels = Labels(values, are_names=True)
            warnings = list(self._skipped_file_warnings(top_images))
            if given_classes is None:
                warnings += [*class_name_warnings(classes), *self._class_warnings(sizes)]
            layout = f"The labels are the {len(sizes):,} folder(s) in {str(self._tree.top)!r}."
        elif top_images:
            self._add_images("", top_images)
            warnings = list(self._skipped_file_warnings([]))
            layout = f"{self.title} has no class folders, so its images have no labels."
            if self._lists:
                layout += f" {self._list_advice()}."
        elif self._broken_links:
            raise SourceError(
                f"{self.title} holds no images, and its link {self._broken_links[0]!r} leads "
                "nowhere. Mount or restore the link's target"
            )
        else:
            example = self._first_non_image
            others = f", only other files such as {example!r}" if example else ""
            raise SourceError(
                f"{self.title} holds no images{others}. Give a folder of .jpg, .png or other image "
                "files, a folder with one such folder per class, or shards. For a list, an archive "
                "or arrays, give the file's own path"
            )
        if masks := self._masks:
            warnings += masks.check_missing()
        mask_names = masks.names if masks else None
        return build_index(
            self._names, mask_names, labels, classes, warnings, versions, layout=layout
        )

    def _add_class(self, class_folder: str) -> int:
        """Add all images under a class folder, and return their number."""
        images: dict[str, list[str]] = {}
        total = before = self._names.count
        pending = [(class_folder, {self._tree.identity("")})]
        while pending:
            folder, ancestors = pending.pop()
            if (identity := self._tree.identity(folder)) in ancestors:  # A symlink loop.
                continue
            children, images[folder] = self._list(folder)
            pending += [(f"{folder}/{child}", ancestors | {identity}) for child in children]
            total += len(images[folder])
            self._context.progress("Listing images", total, None)
        for folder in sorted(images):
            self._add_images(folder, images[folder])
        if total > before and not images.get(class_folder):
            self._inner_folders = sorted(folder for folder in images if images[folder])
        return total - before

    def _add_images(self, folder: str, images: list[str]) -> None:
        self._names.extend([f"{folder}/{name}" for name in images] if folder else images)
        if self._masks:
            self._masks.add(folder, images)

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        """A folder's subfolders, and its sorted images."""
        listing = self._tree.listdir(folder)
        if outside := [name for name in listing.outside if not is_junk(name)]:
            raise self._context.roots.access_error(self._tree.top / folder / min(outside))
        images, broken = [], set(listing.broken)
        for name in sorted(listing.files):
            if is_junk(name):
                continue
            if is_image_name(name):
                images.append(name)
                continue
            if name in broken:
                self._broken_links.append(os.path.join(folder, name))
                continue
            self._first_non_image = self._first_non_image or os.path.join(folder, name)
            if not folder and _LIST_NAME.fullmatch(name):
                self._lists.append(name)
            if folder and os.path.splitext(name)[1].lower() in _UNSUPPORTED_SUFFIXES:
                self._first_unsupported = self._first_unsupported or os.path.join(folder, name)
        return [name for name in listing.folders if not is_junk(name)], images

    def _skipped_file_warnings(self, unclassified: list[str]) -> Iterator[str]:
        if self._broken_links:
            yield (
                f"{self.title}: the links {reprlib.repr(self._broken_links)} lead nowhere and are "
                "left out. A missing class shifts the labels of later classes. Mount or restore "
                "the links' targets, or remove the links"
            )
        if unclassified:
            yield (
                f"{self.title}: images in no class folder are left out ({len(unclassified):,}, "
                f"such as {unclassified[0]!r}). Move them into a class folder, or use a list file"
            )
        if self._first_unsupported:
            yield (
                f"{self.title}: files such as {self._first_unsupported!r} are left out because "
                "they have no known image extension. If they are samples, rename or convert them"
            )

    def _class_warnings(self, sizes: dict[str, int]) -> Iterator[str]:
        full = [name for name, size in sizes.items() if size]
        if empty := [name for name, size in sizes.items() if not size]:
            yield (
                f"{self.title}: the classes {reprlib.repr(empty)} have no images but still get "
                "labels. If they are not classes, remove them or pass classes="
            )
        if all(map(_SPLIT_NAME.fullmatch, sizes)) or _are_splits(sizes):
            yield (
                f"{self.title}: its classes are {list(sizes)}, which look like the splits of a "
                "data set. You probably want one of those folders"
                + (f". {self._list_advice()}" if self._lists else "")
            )
        # One folder with no list beside it is the usual way to give ImageFolder unlabelled images.
        elif self._lists if len(full) == 1 else all(map(_CONTAINER_NAME.fullmatch, full)):
            advice = self._list_advice() if self._lists else _SUBFOLDER_ADVICE
            yield (
                f"{self.title}: the labels are taken from the folders {reprlib.repr(full)}, which "
                f"do not look like classes. {advice}, or else pass classes="
            )
        elif len(full) == 1 and len(self._inner_folders) > 1:
            yield (
                f"{self.title}: every image is in the one class {full[0]!r}, which holds the "
                f"folders {reprlib.repr(self._inner_folders)}. If those are the classes, name the "
                "folder above them as the source, or else pass classes="
            )

    def _list_advice(self) -> str:
        names = " or ".join(map(repr, self._lists[:_MAX_LISTS_NAMED]))
        return f"If {names} holds the labels, read it with ListFile(path, root=...)"


def _are_splits(names: Collection[str]) -> bool:
    """Whether most names are like `seg_train` and `seg_test`. One `train` may be a class."""
    words = [match[0].lower() for match in map(_SPLIT_NAME.search, names) if match]
    return len(set(words)) > 1 and 2 * len(words) > len(names)


class MaskFinder:
    """Finds each image's mask in a second tree, by the image's path without its extension."""

    def __init__(self, tree: Tree, prefix: str, suffix: str) -> None:
        """`prefix` is the path from the images' folder to the tree."""
        self.names = NameBuffer()
        """Mask paths, relative to the images' folder. A missing mask gets a path too, so reading it
        fails and its image becomes a bad sample."""
        self._tree, self._prefix, self._suffix = tree, prefix, suffix
        self._title = f"The mask folder {str(tree.top)!r}"
        if not (os.path.isabs(prefix) or is_url(prefix) or prefix.split("/")[0] == ".."):
            raise SourceError(
                f"{self._title} is within the images' folder, so masks would be read as images. "
                "Keep the two folders apart, or name the pairs in a list file or as Items"
            )
        self._missing_count, self._first_missing = 0, ""

    def add(self, folder: str, images: Sequence[str]) -> None:
        """Add the masks for the images of one folder."""
        found = {os.path.splitext(name)[0]: name for name in self._list(folder)}
        stems = [os.path.splitext(name)[0] + self._suffix for name in images]
        if missing := [stem for stem in stems if stem not in found]:
            self._missing_count += len(missing)
            self._first_missing = self._first_missing or os.path.join(folder, missing[0] + ".png")
        parent = os.path.join(self._prefix, folder)
        self.names.extend([os.path.join(parent, found.get(stem, stem + ".png")) for stem in stems])

    def check_missing(self) -> Iterator[str]:
        """Yields a warning if some masks are missing. Raises if all are."""
        if self._missing_count == self.names.count:
            raise SourceError(
                f"{self._title} has no mask for any image, such as {self._first_missing!r}. If the "
                "masks' names have a suffix, as in 'a_mask.png', pass mask_suffix='_mask'"
            )
        if self._missing_count:
            yield (
                f"{self._title} lacks {self._missing_count:,} masks, such as "
                f"{self._first_missing!r}, and their images are bad samples. To leave them out, "
                "name the pairs in a list file"
            )

    def _list(self, folder: str) -> list[str]:
        """A folder's masks with the PNGs last, so a PNG overrides other files with its stem."""
        try:
            listing = self._tree.listdir(folder)
        except FileNotFoundError:
            return []
        names = [*listing.files, *listing.outside]
        masks = (name for name in names if is_image_name(name) and not is_junk(name))
        return sorted(masks, key=lambda name: (name.lower().endswith(".png"), name))
