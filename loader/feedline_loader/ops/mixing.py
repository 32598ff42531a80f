"""Soft labels, and the ops that edit the engine's output: erasing, MixUp and CutMix."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline_loader.ops.values import as_numbers, stack_if_uniform
from feedline_loader.planning.candidates import draw_candidates
from feedline_loader.planning.draws import Draws, Floats
from feedline_loader.planning.field import OpContext, value_op
from feedline_loader.planning.steps import Array, Points, Sizes, rects
from feedline_loader.row_errors import map_rows
from feedline_protocol import ops
from feedline_protocol.columns import Column
from feedline_protocol.edits import Blend, Erase, Paste
from feedline_protocol.errors import RecipeError, SampleError
from feedline_protocol.ops.mixing import Mixing

# Gamma values are drawn by rejection sampling with a fixed number of attempts. Each attempt is
# accepted with a probability of at least 95%, so in practice some attempt always succeeds.
_GAMMA_ATTEMPTS = 12


@value_op(ops.SoftLabels)
def soft_labels(op: ops.SoftLabels, column: Column, context: OpContext) -> Column:
    count = op.num_classes or context.batch.num_classes
    if count is None:
        op.refuse("num_classes", "must be given, since the source does not know it")
    context.batch.limits.check_batch(len(column), len(column) * count * 4)
    labels = np.zeros((len(column), count), np.float32)
    are_sets = context.batch.labels_are_sets and context.column == "label"

    def fill(weights: Array, value: Any) -> None:
        values = as_numbers(value, repr(context.field)).ravel().tolist()
        if (are_sets or len(values) == 1) and all(0 <= v < count and v % 1 == 0 for v in values):
            weights[list(map(int, values))] = 1
        elif len(values) == count and set(values) <= {0, 1} and not are_sets:
            weights[:] = values
        else:
            found = values[0] if len(values) == 1 else f"{len(values)} numbers"
            raise SampleError(
                f"{context.field!r} is {found}, and SoftLabels takes a class from 0 to {count - 1} "
                "or one 0/1 flag per class; check num_classes, and if labels start at 1, "
                "put Offset(-1) first"
            )

    stacked = stack_if_uniform(column)
    if stacked is not None and _is_one_class_per_row(stacked, count):
        labels[np.arange(len(stacked)), stacked.ravel()] = 1
    else:
        map_rows(fill, labels, column)
    labels *= 1 - op.smoothing
    labels += op.smoothing / count
    return labels


def _is_one_class_per_row(values: Array, count: int) -> bool:
    is_one_integer = values.size == len(values) and values.dtype.kind in "iu"
    return is_one_integer and bool(0 <= values.min() <= values.max() < count)


@value_op(ops.MixUp)
def mixup(op: ops.MixUp, column: Column, context: OpContext) -> Column:
    return _mix(op, column, context, op.alpha, is_cutmix=False)


@value_op(ops.CutMix)
def cutmix(op: ops.CutMix, column: Column, context: OpContext) -> Column:
    return _mix(op, column, context, op.alpha, is_cutmix=True)


@value_op(ops.MixUpOrCutMix)
def mixup_or_cutmix(op: ops.MixUpOrCutMix, column: Column, context: OpContext) -> Column:
    is_cutmix = bool(context.draws.for_row(0).substream("choice").chance(op.cutmix_chance)[0])
    return _mix(op, column, context, op.cutmix if is_cutmix else op.mixup, is_cutmix=is_cutmix)


def _mix(op: Mixing, images: Column, context: OpContext, alpha: float, *, is_cutmix: bool) -> Array:
    """Mix each image and its labels with the previous row's. All rows use row 0's random values."""
    if not isinstance(images, np.ndarray):
        raise RecipeError(
            f"{type(op).__name__}: the images of {context.field!r} differ in size. Crop or resize "
            "them to one size first."
        )
    plan, draws = context.batch.plans[context.field], context.draws.for_row(0)
    if not draws.chance(op.p)[0]:
        return images
    own_weight = draw_mix_weight(alpha, draws)
    if is_cutmix:
        (start,), (stop,) = draw_cut(own_weight, plan.size[:1], draws)
        context.edit(images, Paste((*start.tolist(), *stop.tolist())))
        own_weight = 1 - (stop - start).prod(keepdims=True) / plan.size[0].prod()
    else:
        context.edit(images, Blend(float(own_weight[0])))
    # An optional field may be absent.
    for labels in (context.batch.outputs.get(name) for name in op.labels):
        if isinstance(labels, np.ndarray):
            labels[...] = own_weight * labels + (1 - own_weight) * np.roll(labels, 1, axis=0)
    return images


def draw_mix_weight(alpha: float, draws: Draws) -> Floats:
    """Beta(alpha, alpha), from two gamma values. Logarithms keep small alphas from underflowing."""
    log_ratio = _draw_log_gamma(alpha, draws) - _draw_log_gamma(alpha, draws)
    return np.asarray(0.5 + 0.5 * np.tanh(log_ratio / 2))


def _draw_log_gamma(alpha: float, draws: Draws) -> Floats:
    """The log of a Gamma(alpha) value: Marsaglia and Tsang's method for alpha + 1, rescaled."""
    centre = alpha + 2 / 3
    normal = draws.normals(_GAMMA_ATTEMPTS)
    cube = np.maximum(1 + normal / np.sqrt(9 * centre), 1e-30) ** 3
    bound = normal**2 / 2 + centre * (1 - cube + np.log(cube))
    first = (np.log1p(-draws.uniforms(_GAMMA_ATTEMPTS)) < bound).argmax(axis=1)
    gamma = centre * cube[np.arange(draws.rows), first]
    return np.asarray(np.log(gamma) + np.log1p(-draws.uniform()) / alpha)


def draw_cut(own_weight: Floats, image: Sizes, draws: Draws) -> tuple[Points, Points]:
    """The top left and bottom right of a rectangle with a random centre, clipped to the image."""
    centre = (draws.uniforms(2) * image).astype(np.int64)
    half = (np.sqrt(1 - own_weight)[:, None] / 2 * image).astype(np.int64)
    return np.maximum(centre - half, 0), np.minimum(centre + half, image)


@value_op(ops.RandomErasing)
def random_erasing(op: ops.RandomErasing, column: Column, context: OpContext) -> Column:
    plan = context.batch.plans[context.field]
    for index, (origins, sizes) in enumerate(draw_rectangles(op, plan.size, context.draws)):
        boxes = rects(origins, origins + sizes)
        for row in np.flatnonzero(sizes.all(axis=1)).tolist():
            box = tuple(boxes[row].tolist())
            draws = context.draws.for_row(row).substream(f"noise{index or ''}")
            if op.value == "random":
                context.edit(column, Erase(row, box), _noise(draws, (plan.channels, *sizes[row])))
            else:
                value = draws.normals(plan.channels) if op.value == "random_colour" else op.value
                context.edit(column, Erase(row, box, tuple(np.ravel(value).tolist())))
    return column


def draw_rectangles(
    op: ops.RandomErasing, image: Sizes, draws: Draws
) -> Iterator[tuple[Points, Sizes]]:
    """`max_count` times, the top left corner and size of a rectangle in each image.

    Size 0 erases nothing.
    """
    chosen = draws.chance(op.p)
    counts = 1 + draws.substream("count").integers(op.max_count)
    scale = np.divide.outer(op.scale, counts[:, None])
    for index in range(op.max_count):
        # Swap each candidate's sides: this op's ratio is height / width, the inverse of a crop's.
        candidates = np.stack(draw_candidates(scale, op.ratio, draws).sizes(image)[::-1], axis=-1)
        candidates = np.minimum(candidates, image[:, None]).astype(np.int64)
        fits = np.all(candidates < image[:, None], axis=-1)
        is_erased = chosen & (index < counts) & fits.any(axis=1)
        size = candidates[np.arange(len(image)), fits.argmax(axis=1)] * is_erased[:, None]
        yield (draws.uniforms(2) * (image - size + 1)).astype(np.int64), size


def _noise(draws: Draws, shape: tuple[int, ...]) -> Array:
    """Standard normal noise by Box-Muller in float32: several times faster than `Draws.normals`."""
    count = int(np.prod(shape))
    radius = np.sqrt(-2 * np.log((1 - draws.uniforms((count + 1) // 2)[0]).astype(np.float32)))
    angle = (2 * np.pi * draws.uniforms(len(radius))[0]).astype(np.float32)
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count].reshape(shape)
