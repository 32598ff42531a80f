"""Collecting a field's image ops on the host, and fusing them into the fewest engine steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from feedline_loader.planning.steps import (
    Array,
    Branch,
    GraphStep,
    OutputFormat,
    Padding,
    Points,
    Resample,
    Sizes,
    Step,
    View,
    areas,
    rects,
)
from feedline_protocol.ops.base import Interpolation
from feedline_protocol.ops.geometry import PaddingMode

# With these filters, flipping before and after the resize gives different pixels.
_ASYMMETRIC_FILTERS = ("nearest", "bilinear_tf1")


class PointTransform(msgspec.Struct, frozen=True):
    """A step's effect on coordinates: (y, x) becomes `matrix @ (y, x, 1)` in an image of `size`."""

    matrix: NDArray[np.float64]
    size: Sizes
    kind: Literal["crop", "resize", "flip", "pad", "warp"] = "warp"
    """With the two attributes below, what a paired image needs to repeat the step."""
    interpolation: Interpolation = "bilinear"
    padding_mode: PaddingMode = "constant"

    def inverse_matrix(self) -> NDArray[np.float64]:
        linear = np.linalg.inv(self.matrix[:, :, :2])
        return np.concatenate([linear, -linear @ self.matrix[:, :, 2:]], axis=2)


class ImagePlan:
    """The steps for one field of one batch. Image ops add to the plan, and touch no pixels."""

    def __init__(
        self, size: Sizes, channels: int, earlier: Mapping[str, "ImagePlan"] | None = None
    ) -> None:
        self.earlier = dict(earlier or {})
        """The plans of the recipe's earlier image fields, by name."""
        self.stored_size = size
        self.size = size
        self.min_size = (1, 1)
        """A lower bound on `size` that holds for every batch. All batches must have the same steps,
        so an op may choose its steps from `min_size`, but not from `size`."""
        self.buckets: NDArray[np.uint8] | None = None
        """With `AspectBuckets`: the index of each row's size."""
        self.channels = channels
        self.output_format = OutputFormat.uint8(channels)
        self.max_canvas_pixels = 0
        """The area of the largest image that padding or a warp produces."""
        self._steps: list[Step] = [Resample.whole(size)]
        self._transforms: list[Callable[[], PointTransform]] = []
        self._crops_a_resize = False

    def transforms(self) -> list[PointTransform]:
        """The transforms that boxes and masks replay to follow the image. Made only on request."""
        return [make() for make in self._transforms]

    def broadcast(self, pair: ArrayLike) -> Sizes:
        """One number or one (height, width), repeated for every image."""
        one = np.empty((1, 2), np.int64)
        one[:] = pair
        return one.repeat(len(self.size), axis=0)

    def crop(self, origin: Points, size: Sizes) -> None:
        """Keep a rectangle that lies inside the image."""
        step = self._last_resample()
        start = origin
        if step.flips is not None:
            start = np.where(step.flips, step.size - origin - size, origin)
        # Without a resize, the scale is 1.
        scale = step.scale() if step.filter else 1.0
        corner = step.box[:, :2] + start * scale
        box = rects(corner, corner + size * scale)
        # After a resize, the filter still reads the pixels just outside the crop.
        window = step.window if step.filter else box.astype(np.int64)
        self._crops_a_resize |= step.filter is not None
        self._steps[-1] = replace(step, window=window, box=box, size=size)
        self._move_points(lambda: _scale_and_shift("crop", 1, -origin, size), size)
        self.min_size = (1, 1)

    def resize(self, size: Sizes, interpolation: Interpolation) -> None:
        step = self._last_resample()
        if step.filter or (step.flips is not None and interpolation in _ASYMMETRIC_FILTERS):
            step = Resample.whole(self.size)
            self._steps.append(step)
        self._steps[-1] = replace(step, size=size, filter=interpolation)
        old = self.size
        self._move_points(
            lambda: _scale_and_shift("resize", size / old, 0, size, interpolation=interpolation),
            size,
        )
        self.min_size = (1, 1)

    def flip(self, chosen: NDArray[np.bool_], axis: int) -> None:
        step = self._last_resample()
        flips = np.zeros(self.size.shape, bool)
        flips[:, axis] = chosen
        self._steps[-1] = replace(step, flips=flips if step.flips is None else flips ^ step.flips)
        size = self.size
        self._move_points(lambda: _scale_and_shift("flip", 1 - 2 * flips, flips * size, size), size)

    def pad(self, step: Padding, offset: Points, size: Sizes) -> None:
        """Add the step that places each image at `offset` on a canvas of `size`."""
        self._steps.append(step)
        self._move_to_canvas(
            lambda: _scale_and_shift("pad", 1, offset, size, padding_mode=step.mode), size
        )

    def apply(
        self,
        build: Callable[..., Any],
        transform: PointTransform | None = None,
        host: Callable[..., Array] | None = None,
        **inputs: Array,
    ) -> None:
        """Add a step whose DALI operators are created by `build(images, **inputs)`.

        `build` runs only when a pipeline is built, so values that vary between images or batches
        must be passed in `inputs`.

        A step that moves pixels must give its `transform`. If `host` is given, the tuned CPU
        engine calls it instead of DALI, with each image and then its row of each input, in order.
        """
        self._steps.append(GraphStep(build, inputs, host))
        if transform is not None:
            self._move_to_canvas(lambda: transform, transform.size)

    @contextmanager
    def only(self, chosen: NDArray[np.bool_]) -> Iterator[None]:
        """Steps added inside the block run only on the chosen images."""
        steps, transforms, size, min_size = self._steps, self._transforms, self.size, self.min_size
        self._steps, self._transforms = [], []
        yield
        if self._steps:
            steps.append(Branch(chosen, tuple(self._steps)))
        transforms.extend(partial(_only_chosen, make, chosen, size) for make in self._transforms)
        self._steps, self._transforms = steps, transforms
        self.size = np.where(chosen[:, None], self.size, size)
        height, width = map(min, min_size, self.min_size)
        self.min_size = (height, width)

    @property
    def first_resample(self) -> Resample:
        assert isinstance(self._steps[0], Resample)
        return self._steps[0]

    @property
    def has_random_crop(self) -> bool:
        return isinstance(first := self._steps[0], Resample) and first.is_random

    def mark_random_crop(self) -> None:
        """Keep the engine from caching the first Resample's result, which no epoch would reuse."""
        self._steps[0] = replace(self.first_resample, is_random=True)

    def view(self, compact: bool = False) -> View:
        """The planned steps. With `compact`, the output keeps its layout but stays uint8."""
        uint8 = OutputFormat.uint8(self.channels, self.output_format.planar)
        steps = self._steps
        if self._crops_a_resize:  # Otherwise each window is its box.
            steps = [s.with_minimal_window() if isinstance(s, Resample) else s for s in steps]
        return View(tuple(steps), uint8 if compact else self.output_format, self.size)

    def _last_resample(self) -> Resample:
        """The Resample that ends the plan. Appends one if the plan ends with another step."""
        step = self._steps[-1] if self._steps else None
        if not isinstance(step, Resample):
            step = Resample.whole(self.size)
            self._steps.append(step)
        return step

    def _move_points(self, make_transform: Callable[[], PointTransform], size: Sizes) -> None:
        self._transforms.append(make_transform)
        self.size = size

    def _move_to_canvas(self, make_transform: Callable[[], PointTransform], size: Sizes) -> None:
        self._move_points(make_transform, size)
        self.max_canvas_pixels = max(self.max_canvas_pixels, int(areas(size).max()))


def _only_chosen(
    make_transform: Callable[[], PointTransform], chosen: NDArray[np.bool_], old_size: Sizes
) -> PointTransform:
    transform = make_transform()
    matrix = np.where(chosen[:, None, None], transform.matrix, np.eye(2, 3))
    size = np.where(chosen[:, None], transform.size, old_size)
    return replace(transform, matrix=matrix, size=size)


def _scale_and_shift(
    kind: Any, scale: ArrayLike, shift: ArrayLike, size: Sizes, **method: Any
) -> PointTransform:
    matrix = np.zeros((len(size), 2, 3))
    matrix[:, (0, 1), (0, 1)] = scale
    matrix[:, :, 2] = shift
    return PointTransform(matrix, size, kind, **method)
