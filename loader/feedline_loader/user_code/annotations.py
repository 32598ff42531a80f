"""In a worker: passing an image's masks and boxes to a function, and taking them back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.errors import SampleError

Array = NDArray[Any]
Annotations = list[tuple[str, str, Any]]
"""For each field: its name, its kind and its value. The kind is MASK, BOXES, or for one value per
box, the name of the field with the boxes."""
MASK, BOXES = ":mask", ":boxes"

_MAX_CHANNELS = 4
# Multiplying (left, top, right, bottom) by these matrices gives albumentations' box formats.
_BOX_FORMATS = {
    "pascal_voc": np.eye(4),
    "albumentations": np.eye(4),
    "coco": np.kron([[1, -1], [0, 1]], np.eye(2)),
    "yolo": np.kron([[0.5, -1], [0.5, 1]], np.eye(2)),
}


def is_planar(image: Array, is_tensor: bool, was_planar: bool) -> bool:
    """Whether the channels come first. Where the shape does not tell, a tensor's do."""
    if image.ndim < 3:
        return False
    is_first, is_last = image.shape[-3] <= _MAX_CHANNELS, image.shape[-1] <= _MAX_CHANNELS
    return bool(is_first) if is_first != is_last else is_tensor or was_planar


def call_plain(
    function: Any, image: Any, annotations: Annotations, image_key: str
) -> tuple[Any, Annotations]:
    """`function(image, **annotations)` returns them all, as a dict or in order."""
    names = [name for name, _, _ in annotations]
    result = function(image, **{name: value for name, _, value in annotations})
    keys = [image_key, *names]
    if isinstance(result, Mapping) and all(key in result for key in keys):
        result = [result[key] for key in keys]
    if not isinstance(result, tuple | list) or len(result) != len(keys):
        raise SampleError(
            f"the function must return ({', '.join(keys)}), or a dict with those keys; if it moves "
            "no pixel and needs only the image, use Call(annotations=False)"
        )
    pairs = zip(annotations, result[1:], strict=True)
    return result[0], [(name, kind, _like(old, new)) for (name, kind, old), new in pairs]


def call_albumentations(
    function: Any, image: Any, annotations: Annotations, image_key: str
) -> tuple[Any, Annotations]:
    masks, boxes = list(map(_narrow, _values(annotations, MASK))), _all_boxes(annotations)
    data = {"image": image}
    if masks:
        data |= {"mask": masks[0]} if len(masks) == 1 else {"masks": np.stack(masks)}
    processor = getattr(function, "processors", {}).get("bboxes")
    if processor is None and boxes is not None:
        raise SampleError(
            "the image has boxes, so its albumentations transform must be a Compose with "
            "bbox_params; if it moves no pixel, use Call(annotations=False)"
        )
    if processor is not None:
        box_format = processor.params.format
        given = np.empty((0, 4)) if boxes is None else boxes
        given = given @ _box_matrix(box_format, image.shape[:2])
        # The fifth column tells which boxes are kept, so the label fields need no real values.
        data["bboxes"] = np.column_stack([given, np.arange(len(given))]).astype(np.float32)
        data |= dict.fromkeys(processor.params.label_fields or (), [0] * len(given))
    result = function(**data)
    image, kept = result[image_key], None
    if boxes is not None:
        shape = tuple(image.shape)
        is_chw = is_planar(image, not isinstance(image, np.ndarray), False)
        found = np.asarray(result["bboxes"], np.float64).reshape(-1, 5)
        matrix = _box_matrix(box_format, shape[1:] if is_chw else shape[:2])
        boxes, kept = found[:, :4] @ np.linalg.inv(matrix), found[:, 4].astype(np.int64)
    masks = [result["mask"]] if len(masks) == 1 else list(result.get("masks", ()))
    return image, _put_back(annotations, masks, boxes, kept)


def call_torchvision(
    function: Any, image: Any, annotations: Annotations
) -> tuple[Any, Annotations]:
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    if isinstance(image, torch.Tensor):
        image = tv_tensors.Image(image)
    masks, boxes = _values(annotations, MASK), _all_boxes(annotations)
    target: dict[str, Any] = {"masks": [tv_tensors.Mask(_narrow(mask)) for mask in masks]}
    if boxes is not None:
        size = tuple(functional.get_size(image))
        target["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
        target["labels"] = torch.arange(len(boxes))
    image, target = function(image, target)
    kept = None
    if boxes is not None:
        boxes = functional.convert_bounding_box_format(target["boxes"], new_format="XYXY").numpy()
        kept = target["labels"].numpy()
    return image, _put_back(annotations, target["masks"], boxes, kept)


def _values(annotations: Annotations, kind: str) -> list[Any]:
    return [value for _, its_kind, value in annotations if its_kind == kind]


def _all_boxes(annotations: Annotations) -> Array | None:
    return np.concatenate(boxes) if (boxes := _values(annotations, BOXES)) else None


def _narrow(mask: Array) -> Array:
    """OpenCV and PyTorch cannot resample every integer type."""
    return mask.astype(np.uint8 if 0 <= mask.min() <= mask.max() < 256 else np.float32)


def _box_matrix(box_format: str, size: tuple[int, ...]) -> Array:
    height, width = size if box_format in ("albumentations", "yolo") else (1, 1)
    return np.asarray(_BOX_FORMATS[box_format] / [width, height, width, height])


def _put_back(annotations: Annotations, masks: list[Any], boxes: Any, kept: Any) -> Annotations:
    """`kept` holds the index that each of `boxes` had in the result of `_all_boxes`."""
    remaining_masks, first_box = iter(masks), 0
    kept_by_field: dict[str, Array] = {}
    updated = []
    for name, kind, value in annotations:
        if kind == MASK:
            new: Any = np.asarray(next(remaining_masks))
        elif kind == BOXES:
            is_own = (first_box <= kept) & (kept < first_box + len(value))
            new, kept_by_field[name] = boxes[is_own], kept[is_own] - first_box
            first_box += len(value)
        else:
            new = _like(value, [value[index] for index in kept_by_field[kind]])
        updated.append((name, kind, new))
    return updated


def _like(old: Any, new: Any) -> Any:
    """The new value as an array if the old one was. An empty list has no type of its own."""
    if not isinstance(old, np.ndarray):
        return list(new)
    array = np.asarray(new)
    return array if array.size else np.empty((0, *old.shape[1:]), old.dtype)
