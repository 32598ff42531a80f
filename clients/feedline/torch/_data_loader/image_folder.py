"""Serving torchvision's `ImageFolder` with native reading, decoding and transforms."""

import operator
import os
import pkgutil
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch.utils.data import Subset, default_collate

from feedline._batch.batch import Batch
from feedline._warnings import warn
from feedline.presets._torchvision import translate
from feedline_protocol.code import pickle_object
from feedline_protocol.ops import Call, Op
from feedline_protocol.recipe import Field
from feedline_protocol.sources import Items

_MAX_TRIAL_SAMPLES = 8


class NotNative(Exception):
    """The data set must run in Python. The message says why, if it is some kind of ImageFolder."""


class NativeRoute:
    """The server gets the paths that the data set lists, so edits to its `samples` are respected.

    The targets stay in this process, so that they may be of any type.
    """

    def __init__(self, dataset: Any, *, has_worker_init_fn: bool) -> None:
        folder, self._samples = _unwrap(dataset)
        translation = translate(folder.transform)
        if has_worker_init_fn and translation.in_python:
            raise NotNative("its transform has Python code, which worker_init_fn may prepare")
        self._image_type = _try_transform(folder, self._samples)
        self._target_transform = folder.target_transform
        self.source = _list_paths(folder.root, [path for path, _ in self._samples])
        self.fields = (_image_field(translation.ops),)
        self.calls_script = self._target_transform is not None
        self.description = f"ImageFolder is read natively. {translation.describe()}"
        if has_worker_init_fn:
            warn(
                "worker_init_fn is not called, because this ImageFolder is read natively, with no "
                "Python workers. Each sample's augmentations are already seeded."
            )

    def is_current(self, dataset: Any) -> bool:
        try:
            folder, samples = _unwrap(dataset)
        except NotNative:
            return False
        return (
            folder.target_transform is self._target_transform
            and _image_field(translate(folder.transform).ops) == self.fields[0]
            and len(samples) == len(self._samples)
            # A target may be an array, which `==` cannot compare.
            and all(map(operator.is_, samples, self._samples))
        )

    def samples(self, rows: Batch, *, copy: bool) -> list[Any]:
        images = [image.copy() if copy else image for image in rows["image"]]
        if self._image_type is not np.ndarray:
            images = [torch.from_numpy(image).as_subclass(self._image_type) for image in images]
        return list(zip(images, self._targets(rows), strict=True))

    def default_collate(self, rows: Batch) -> Any:
        if isinstance(rows["image"], list):
            return default_collate(self.samples(rows, copy=False))
        return [torch.from_numpy(rows["image"]), default_collate(self._targets(rows))]

    def _targets(self, rows: Batch) -> list[Any]:
        targets = [self._samples[index][1] for index in rows.ids.tolist()]
        return list(map(self._target_transform, targets)) if self.calls_script else targets


def _image_field(ops: Sequence[Op]) -> Field:
    """A function is pickled and not named, so that it gets the script's settings in its module."""

    def pickled(op: Op) -> Op:
        if isinstance(op, Call) and isinstance(op.function, str):
            return structs.replace(op, function=pickle_object(pkgutil.resolve_name(op.function)))
        return op

    return Field("image", tuple(map(pickled, ops)))


def _unwrap(dataset: Any) -> tuple[Any, list[Any]]:
    """The ImageFolder beneath any Subsets, and the paths and targets that `dataset` has."""
    if isinstance(dataset, Subset):
        folder, samples = _unwrap(dataset.dataset)
        _require_no_override(dataset, Subset)
        return folder, [samples[index] for index in dataset.indices]
    module = sys.modules.get("torchvision.datasets.folder")
    if module is None or not isinstance(dataset, module.ImageFolder):
        raise NotNative("")
    _require_no_override(dataset, module.ImageFolder)
    uses_pillow = sys.modules["torchvision"].get_image_backend() == "PIL"
    if not (
        dataset.loader is module.pil_loader
        or (dataset.loader is module.default_loader and uses_pillow)
    ):
        raise NotNative("it has its own loader")
    if getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False):
        raise NotNative(
            "Pillow's LOAD_TRUNCATED_IMAGES is set. For native speed, unset it and pass "
            'on_error="replace", which replaces truncated files with other samples'
        )
    return dataset, list(dataset.samples)


def _require_no_override(dataset: Any, base: type) -> None:
    """Other methods, such as `find_classes`, have had their whole effect on `samples` already."""
    for name in ("__getitem__", "__getitems__", "__len__"):
        if getattr(type(dataset), name, None) is not getattr(base, name, None):
            raise NotNative(f"{type(dataset).__qualname__} overrides {name}")


def _list_paths(root: Any, paths: list[Any]) -> Items:
    """The paths relative to the folder if they are all in it, so that a state survives a move."""
    names = list(map(os.fsdecode, paths))
    try:
        "".join(names).encode()
    except UnicodeEncodeError:
        raise NotNative("a file's name is not UTF-8") from None
    prefix = os.path.join(root, "")
    if not all(name.startswith(prefix) for name in names):
        return Items(tuple(os.path.join(os.getcwd(), name) for name in names), root="/")
    relative = tuple(name.removeprefix(prefix) for name in names)
    return Items(relative, root=os.path.join(os.getcwd(), root))


def _try_transform(folder: Any, samples: list[Any]) -> Any:
    """The type that the transform returns. Native batches can hold one array for each image."""
    for path, _ in samples[:_MAX_TRIAL_SAMPLES]:
        # A sample that fails here is reported in its turn, as a bad sample.
        with suppress(Exception), _keeping_random_state():
            image = folder.loader(path)
            image = image if folder.transform is None else folder.transform(image)
            break
    else:
        raise NotNative("its first samples cannot be loaded in this process")
    is_plain = not getattr(image, "__dict__", None) and "bfloat" not in str(
        getattr(image, "dtype", "")
    )
    if not (type(image) is np.ndarray or (isinstance(image, torch.Tensor) and is_plain)):
        raise NotNative(f"its images are of the type {type(image).__name__}, not plain tensors")
    return type(image)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
