"""Transforming decoded images on the tuned CPU engine.

A step runs in the C kernel, or in its per-image function (`GraphStep.host`), if possible. Otherwise
it runs in a DALI graph.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from feedline_loader.engines.cpu import _kernel
from feedline_loader.engines.dali.graph import graph_results, run_graph
from feedline_loader.engines.dali.pipelines import PipelinePool
from feedline_loader.images.splicing import EntryPoints
from feedline_loader.planning.steps import (
    Array,
    Branch,
    GraphStep,
    ImageJob,
    Output,
    OutputFormat,
    Padding,
    Rects,
    Resample,
    Step,
    View,
    rects,
)
from feedline_loader.storage.entry_point_store import StoreHandle
from feedline_protocol.finishing import Finishing

StepPath = tuple[str | int, ...]
"""Identifies a group of steps: the view's name, then an index for each level of branching."""
Threads = tuple[object, int]
"""A `ThreadPool`'s queue, and how many of its threads to use."""
Seconds = tuple[float, float]
"""The time taken to decode, and to transform."""

# The kernel ignores the part of a window that lies beyond the image.
_WHOLE_IMAGE = np.array([[0, 0, 2**31, 2**31]])


class KernelPass(msgspec.Struct, frozen=True):
    """One call of the kernel. With `padding`, the step's box may extend past its window."""

    step: Resample
    padding: Padding | None = None


_Group = KernelPass | list[Step]


def transform_view(
    pool: PipelinePool, name: str, images: Sequence[Array], view: View, output: Output
) -> None:
    """Run a view's steps and fill its output. Each recipe needs its own `pool`."""
    steps = view.steps
    # Only a Resample can write the output, so append an identity Resample if necessary.
    if not isinstance(steps[-1], Resample):
        steps = (*steps, Resample.whole(view.size))
    *leading, last = _group_steps(steps)
    images = _apply_groups(pool, (name,), images, leading)
    if isinstance(last, KernelPass):
        run_kernel(images, last, view.output_format, output)
    else:
        job = _graph_job(images, last, view.output_format)
        run_graph(pool, job, {"": output}, key=(name,))


def sole_kernel_pass(view: View) -> KernelPass | None:
    """The one call of the kernel that runs all of the view's steps, if there is such a call."""
    group, *others = _group_steps(view.steps)
    return group if isinstance(group, KernelPass) and not others else None


def _apply_groups(
    pool: PipelinePool, path: StepPath, images: Sequence[Array], groups: list[_Group]
) -> Sequence[Array]:
    for index, group in enumerate(groups):
        if isinstance(group, KernelPass):
            images = _run_kernel_to_uint8(images, group)
        elif isinstance(step := group[0], Branch):
            images = _apply_branch(pool, (*path, index), images, step)
        elif isinstance(step, GraphStep) and step.host is not None:
            images = list(map(step.host, images, *step.inputs.values()))
        else:
            job = _graph_job(images, group, OutputFormat.uint8(images[0].shape[2]))
            images = list(graph_results(pool, job, key=(*path, index))[0])
    return images


def _apply_branch(
    pool: PipelinePool, path: StepPath, images: Sequence[Array], step: Branch
) -> list[Array]:
    merged = list(images)
    if rows := np.flatnonzero(step.chosen).tolist():
        groups = _group_steps(step.select(rows).steps)
        results = _apply_groups(pool, path, [images[row] for row in rows], groups)
        for row, image in zip(rows, results, strict=True):
            merged[row] = image
    return merged


def resample_to_uint8(images: Sequence[Array], step: Resample) -> list[Array]:
    """Resample into new uint8 HWC images."""
    return _run_kernel_to_uint8(images, KernelPass(step))


def normalize_affine(finishing: Finishing, pixels: Array, output: Array) -> None:
    """Like `finishing.apply` when `finishing.is_affine`, but twice as fast, using the C kernel."""
    size = pixels.shape[2:] if finishing.planar else pixels.shape[1:3]
    identity = KernelPass(Resample.whole(np.broadcast_to(size, (len(pixels), 2))))
    scales, shifts = finishing.scale, finishing.shift
    if not finishing.planar:
        run_kernel(pixels, identity, OutputFormat(scales, shifts), output)
        return
    for channel, (scale, shift) in enumerate(zip(scales, shifts, strict=True)):
        planes = np.s_[:, channel, :, :, None]
        run_kernel(pixels[planes], identity, OutputFormat((scale,), (shift,)), output[planes])


def _run_kernel_to_uint8(images: Sequence[Array], kernel_pass: KernelPass) -> list[Array]:
    channels = images[0].shape[2]
    output = [np.empty((*size, channels), np.uint8) for size in kernel_pass.step.size.tolist()]
    run_kernel(images, kernel_pass, OutputFormat.uint8(channels), output)
    return output


def run_kernel(
    images: Sequence[Any] | Array,
    kernel_pass: KernelPass,
    output_format: OutputFormat,
    output: Output,
    entry_points: EntryPoints | None = None,
    exif: bool = False,
    threads: Threads | None = None,
    store: StoreHandle | None = None,
) -> tuple[list[int], Seconds]:
    """See `_kernel.resample`."""
    step, padding = kernel_pass.step, kernel_pass.padding
    return _kernel.resample(
        images,
        step.window,
        step.box,
        step.flips,
        output,
        step.filter or "nearest",
        output_format.scale,
        output_format.shift,
        output_format.planar,
        padding.mode if padding else None,
        padding.fill if padding else 0,
        entry_points,
        exif,
        threads,
        store,
    )


def _group_steps(steps: Sequence[Step]) -> list[_Group]:
    """Group the steps that run together.

    Padding shares a kernel pass with a crop before it, and with the crops and flips after it. A
    `bilinear_tf1` resize outputs unrounded floats, so it shares a DALI graph with the Resamples
    after it.
    """
    groups: list[_Group] = []
    for step in steps:
        last = groups[-1] if groups else None
        if isinstance(step, Padding):
            if isinstance(last, KernelPass) and _is_only_a_crop(last):
                groups[-1] = _padding_pass(step, last.step.window)
            else:
                whole = _WHOLE_IMAGE.repeat(len(step.inputs["start"]), axis=0)
                groups.append(_padding_pass(step, whole))
        elif not isinstance(step, Resample):
            groups.append([step])
        elif isinstance(last, list) and isinstance(last[0], Resample):
            last.append(step)
        elif isinstance(last, KernelPass) and _is_only_padding(last) and step.filter is None:
            corner = last.step.box[:, :2]
            box = step.box + rects(corner, corner)
            fused = Resample(last.step.window, box, step.size, flips=step.flips)
            groups[-1] = KernelPass(fused, last.padding)
        else:
            groups.append([step] if step.gives_floats else KernelPass(step))
    return groups


def _is_only_a_crop(kernel_pass: KernelPass) -> bool:
    step = kernel_pass.step
    return kernel_pass.padding is None and step.filter is None and step.flips is None


def _is_only_padding(kernel_pass: KernelPass) -> bool:
    return kernel_pass.padding is not None and kernel_pass.step.flips is None


def _padding_pass(padding: Padding, window: Rects) -> KernelPass:
    size = padding.inputs["shape"]
    corner = window[:, :2] + padding.inputs["start"]
    box = rects(corner, corner + size).astype(np.float64)
    return KernelPass(Resample(window, box, size), padding)


def _graph_job(images: Sequence[Array], steps: list[Step], output_format: OutputFormat) -> ImageJob:
    step, *rest = steps
    if isinstance(step, Resample):
        # Crop first, so that a cached whole image gives the same values as a partly decoded image.
        images, step = step.crop_to_window(images), step.relative_to(step.window[:, :2])
    sizes = np.array([image.shape[:2] for image in images])
    return ImageJob(images, None, {"": View((step, *rest), output_format, sizes)}, sizes)
