"""Keras's `image_dataset_from_directory`, with a Feedline server to decode and resize."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from feedline._warnings import warn
from feedline.tensorflow._dataset import dataset
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import Interpolation, height_width
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import Items

_SAME_FILTERS: dict[str, Interpolation] = {"bilinear": "bilinear_opencv", "nearest": "nearest"}
_SIMILAR_FILTERS: dict[str, Interpolation] = {
    **dict.fromkeys(("area", "gaussian"), "bilinear"),
    **dict.fromkeys(("bicubic", "lanczos3", "lanczos5", "mitchellcubic"), "bicubic"),
}


def image_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: str | Sequence[float] | None = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: int | tuple[int, int] = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    format: str = "tf",
    verbose: bool = True,
    **options: Any,
) -> Any:
    """Keras's function of this name. Further keywords go to `Recipe` or to `dataset()`.

    Keras checks the arguments, lists the files and splits them, so a validation set is the same as
    it is without Feedline.
    """
    if format != "tf":
        raise RecipeError(f"Feedline gives a tf.data.Dataset, so format must be 'tf': {format!r}.")
    if color_mode == "rgba":
        raise RecipeError(
            'Feedline decodes to 1 or 3 channels, not to "rgba". Use color_mode="rgb", or a '
            "recipe with ops.Decode(background=...) to draw the images on a colour."
        )
    directory = os.fspath(directory)
    # All ranks, and a run that resumes, must list the files in the same order.
    seed = seed or 0
    # Keras shuffles the list of labels in place.
    copied = list(labels) if isinstance(labels, list | tuple) else labels
    listed = keras.utils.image_dataset_from_directory(
        *(directory, copied, label_mode, class_names, color_mode, None, image_size, shuffle, seed),
        *(validation_split, subset, interpolation, follow_links),
        *(crop_to_aspect_ratio, pad_to_aspect_ratio, data_format),
        verbose=verbose,
    )
    parts = listed if subset == "both" else [listed]
    image_spec, *label_spec = tf.nest.flatten(parts[0].element_spec)
    is_planar = (data_format or keras.config.image_data_format()) == "channels_first"
    image = (
        ops.Decode(1 if color_mode == "grayscale" else 3, exif=False),
        *_resize(image_size, interpolation.lower(), crop_to_aspect_ratio, pad_to_aspect_ratio),
        ops.Layout("CHW" if is_planar else "HWC"),
        ops.Cast(image_spec.dtype.name),
    )
    fields, names = [Field("image", image)], parts[0].class_names
    if label_spec:
        fields.append(Field("label", _label_ops(label_mode, label_spec[0].dtype.name, len(names))))
    given = None
    if label_spec and not isinstance(labels, str | None):
        # The labels are in the order of an unshuffled listing.
        in_order = keras.utils.image_dataset_from_directory(
            directory, None, shuffle=False, follow_links=follow_links, verbose=False
        )
        given = dict(zip(in_order.file_paths, labels, strict=True))
    for_recipe = {name: options.pop(name) for name in Recipe.__struct_fields__ if name in options}

    def serve(file_paths: list[str], is_shuffled: bool) -> Any:
        paths = tuple(path.removeprefix(directory).lstrip("/") for path in file_paths)
        if given is not None:
            source = Items(paths, tuple(given[path] for path in file_paths), directory)
        elif label_spec:
            folders = tuple(path.partition("/")[0] for path in paths)
            source = Items(paths, folders, directory, classes=names)
        else:
            source = Items(paths, root=directory)
        recipe = Recipe(source, tuple(fields), batch_size, is_shuffled, seed, **for_recipe)
        data = dataset(recipe, output=("image", "label") if label_spec else "image", **options)
        data.class_names, data.file_paths = names, file_paths
        return data

    if subset == "both":
        return [serve(parts[0].file_paths, shuffle), serve(parts[1].file_paths, False)]
    return serve(listed.file_paths, shuffle)


def _resize(image_size: Any, interpolation: str, crop: bool, pad: bool) -> list[ops.Op]:
    size = height_width(ops.Resize(image_size).size)
    if (resampling := _SAME_FILTERS.get(interpolation)) is None:
        resampling = _SIMILAR_FILTERS[interpolation]
        warn(
            f"Feedline lacks TensorFlow's {interpolation!r} filter and uses Pillow's antialiased "
            f"{resampling!r}, so pixels differ from Keras's. 'bilinear' and 'nearest' are the same."
        )
    if pad:
        return [ops.Letterbox(size, resampling)]
    return [*([ops.CentralAspect(size)] if crop else []), ops.Resize(size, resampling)]


def _label_ops(mode: str | None, dtype: Any, num_classes: int) -> tuple[ops.Op, ...]:
    if mode == "categorical":
        return (ops.SoftLabels(num_classes),)
    return (ops.Cast(dtype), ops.Reshape((1,))) if mode == "binary" else (ops.Cast(dtype),)
