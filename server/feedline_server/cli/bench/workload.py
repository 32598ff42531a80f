"""Translating a recipe into plain parameters, so that other loaders can do the same work."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline import Recipe, ops, presets
from feedline_loader.sources import Source, SourceContext, open_source
from feedline_loader.sources.auto import detect_source
from feedline_loader.sources.shards.find import ShardList
from feedline_loader.sources.tfrecord.framing import starts_with_header
from feedline_loader.sources.tfrecord.shards import TFRECORD
from feedline_loader.storage.roots import Roots
from feedline_protocol import sources
from feedline_server.cli.bench import BenchError


@dataclass(frozen=True)
class ImageFiles:
    paths: list[str]
    labels: list[int]
    class_folders: str | None
    """The parent of the class folders, if `paths` is exactly their contents."""


@dataclass(frozen=True)
class Shards:
    paths: list[str]
    image_key: str
    label_key: str


@dataclass(frozen=True)
class Workload:
    """The parameters of `imagenet_train`, or of `imagenet_eval` if `resize` is set, in NCHW."""

    data: ImageFiles | Shards
    samples: int
    batch_size: int
    size: int
    resize: int | None
    dtype: str
    mean: tuple[float, ...]
    """`mean` and `std` are on the scale of 0 to 255."""
    std: tuple[float, ...]
    scratch: Path
    threads: int = 1
    gpu: int | None = None
    hw_decoder_load: float | None = None

    @property
    def is_training(self) -> bool:
        return self.resize is None

    def require_files(self, baseline: str) -> ImageFiles:
        if not isinstance(self.data, ImageFiles):
            raise BenchError(
                f"{baseline} cannot read TFRecord. Give image files, or remove {baseline} from "
                "--compare."
            )
        return self.data

    def match_server(self, details: dict[str, Any]) -> "Workload":
        """A copy that uses the threads, device and decoder load given in Feedline's `details`."""
        if details["samples"] != self.samples:
            raise BenchError(
                f"The server finds {details['samples']:,} samples, but this machine finds "
                f"{self.samples:,}. Give a path that refers to the same data on both."
            )
        _, on_gpu, gpu = details["engine"].partition("gpu:")
        settings = {name: details[name] for name in ("threads", "hw_decoder_load")}
        return replace(self, gpu=int(gpu) if on_gpu else None, **settings)


def workload_for(recipe: Recipe, scratch: Path) -> Workload:
    op_by_type: dict[type, Any] = {type(op): op for op in recipe.fields[0].ops}
    crop = op_by_type.get(ops.RandomResizedCrop) or op_by_type.get(ops.CenterCrop)
    size: Any = crop.size if crop else None
    resize = op_by_type[ops.Resize].size if ops.Resize in op_by_type else None
    dtype: Any = op_by_type[ops.Cast].dtype if ops.Cast in op_by_type else "float32"
    is_square = isinstance(size, int) and isinstance(resize, int | None)
    if (
        not is_square
        or recipe.source.split
        or recipe.source.keep_classes
        or recipe.fields != imagenet_recipe(recipe.source, 1, size, resize, dtype).fields
    ):
        raise BenchError(
            "--compare supports only imagenet_train and imagenet_eval, with any square size and "
            "dtype, and no split or keep_classes. Leave --compare out for this recipe."
        )
    if "://" in str(getattr(recipe.source, "path", "")):
        raise BenchError("The other loaders can only be given local files. Leave --compare out.")
    mean, std = (0.0,) * 3, (1.0,) * 3
    if normalize := op_by_type.get(ops.Normalize):
        mean, std = (tuple(255 * x for x in xs) for xs in (normalize.mean, normalize.std))
    context = SourceContext(Roots(["/"]), Path.cwd(), scratch)
    with closing(open_source(recipe.source, context)) as source:
        spec = recipe.source
        if isinstance(spec, sources.Auto):
            spec = detect_source(spec, context)
        if isinstance(spec, sources.Mix):
            raise BenchError("The other loaders cannot mix sources. Leave --compare out.")
        if isinstance(spec, sources.TFRecord):
            data: ImageFiles | Shards = _list_shards(spec, source, context)
        else:
            data = _list_files(spec, source)
    batch_size = recipe.batch_size or 1
    return Workload(data, source.count, batch_size, size, resize, dtype, mean, std, scratch)


def imagenet_recipe(data: Any, batch_size: int, size: int, resize: Any, dtype: Any) -> Recipe:
    """The `imagenet_train` preset if `resize` is None, or else `imagenet_eval`."""
    if resize is None:
        return presets.imagenet_train(data, batch_size=batch_size, size=size, dtype=dtype)
    return presets.imagenet_eval(data, batch_size=batch_size, size=size, resize=resize, dtype=dtype)


def _list_files(spec: sources.Source, source: Source) -> ImageFiles:
    ids = np.arange(source.count)
    if (paths := source.image_paths(ids)) is None:
        raise BenchError(
            "The other loaders can only be given image files or TFRecord shards. Leave --compare "
            "out, or compare on the output of `feedline pack`."
        )
    if source.classes is None:
        # The source has no classes, so use label 0. Labels barely affect the timing.
        return ImageFiles(paths, [0] * source.count, None)
    labels = [int(np.ravel(row)[0]) for row in source.read(ids, ["label"]).columns["label"]]
    return ImageFiles(paths, labels, spec.path if isinstance(spec, sources.Folder) else None)


def _list_shards(spec: sources.TFRecord, source: Source, context: SourceContext) -> Shards:
    found = ShardList(spec.path, TFRECORD, context)
    paths = [str(shard.path) for shard in found if shard.size]
    for path in paths:
        with open(path, "rb") as file:
            if not starts_with_header(file.read(64)):
                raise BenchError(f"--compare cannot use compressed shards, such as {path!r}.")

    def feature_key(column: str, given: str | None, imagenet_key: str) -> str:
        source.require(column)
        return given or (imagenet_key if source.require(imagenet_key, optional=True) else column)

    image_key = feature_key("image", spec.image_key, "image/encoded")
    return Shards(paths, image_key, feature_key("label", spec.label_key, "image/class/label"))
