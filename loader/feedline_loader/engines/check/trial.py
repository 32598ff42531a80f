"""One trial: an engine decodes built-in JPEGs in a subprocess, and Pillow decodes them too."""

import io
import mmap
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from PIL import Image, ImageOps

from feedline_loader.child_process import call_in_child
from feedline_loader.engines.base import Runner
from feedline_loader.engines.check import decoder_log
from feedline_loader.engines.check.jpegs import make_jpeg
from feedline_loader.engines.check.pixels import Difference
from feedline_loader.engines.dali.engine import DaliEngine
from feedline_loader.engines.dali.pipelines import DeviceConfig
from feedline_loader.images.prepare import prepare
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Array, ImageJob, OutputFormat
from feedline_protocol.errors import ServerError
from feedline_protocol.ops import Decode

TIME_LIMIT_SECONDS = 60

# Enough images that a GPU divides them between its hardware decoder and its CUDA decoder.
_BATCH_SIZE = 32
_CROP, _RESIZED = 96, 64
_SCALE, _SHIFT = 1 / 64, -2.0
_BATCH_MARK = "Feedline: next batch"


@dataclass(frozen=True)
class TrialResult:
    difference: Difference
    decoders: Counter[str]
    """How many images each decoder decoded."""


def run_trial(config: DeviceConfig, batches: Sequence[Sequence[str]]) -> list[TrialResult]:
    """One result for each batch, which is given as the JPEG forms in it. Raises ChildFailed."""
    differences, log = call_in_child(
        f"{__name__}:_compare_batches", [config, batches], TIME_LIMIT_SECONDS, decoder_log.VERBOSE
    )
    decoders = decoder_log.count_decoders(log, _BATCH_MARK)
    return list(map(TrialResult, msgspec.convert(differences, list[Difference]), decoders))


def _compare_batches(config: DeviceConfig, batches: list[list[str]]) -> list[Difference]:
    engine = DaliEngine(config)
    # Shared memory, like a slot, and large enough for either output.
    slot = np.frombuffer(mmap.mmap(-1, _BATCH_SIZE * _CROP**2 * 3 * 4), np.uint8)
    runners = engine.new_runner(), engine.new_runner()
    differences = []
    for forms in batches:
        print(_BATCH_MARK, flush=True)
        differences.append(_compare_batch(forms, *runners, slot))
    # An engine that had to fall back on its own has not proved these settings.
    if engine.late_warning:
        raise ServerError(engine.late_warning)
    return differences


def _compare_batch(forms: list[str], crop: Runner, train: Runner, slot: Array) -> Difference:
    """Compare plain crops, and crops that are resized, flipped and normalized as for training."""
    files = [make_jpeg(forms[row % len(forms)], seed=row) for row in range(_BATCH_SIZE)]
    encoded = prepare(files, channels=3, exif=True, max_pixels=sys.maxsize)
    # Some crops lie inside the image, and the clipped ones touch its edges.
    room = encoded.sizes - _CROP
    origins = np.random.default_rng(0).integers(-20, room + 20).clip(0, room)
    plan = ImagePlan(encoded.sizes, channels=3)

    def run_into_slot(runner: Runner) -> Array:
        view = plan.view()
        slot.fill(0)
        output = view.allocate(
            lambda shape, dtype: slot[: view.nbytes()].view(dtype).reshape(shape)
        )
        runner(ImageJob(encoded.blobs, Decode(), {"": view}, encoded.sizes), {"": output})
        return np.array(output)

    plan.crop(origins, plan.broadcast(_CROP))
    crops = list(map(_crop_with_pillow, files, origins.tolist()))
    cropped = Difference.between(run_into_slot(crop), np.array(crops))

    plan.resize(plan.broadcast(_RESIZED), "bilinear")
    plan.flip(np.ones(len(files), bool), axis=1)
    plan.output_format = OutputFormat((_SCALE,) * 3, (_SHIFT,) * 3, "float32", planar=True)
    levels = (run_into_slot(train).transpose(0, 2, 3, 1) - _SHIFT) / _SCALE
    resized = [image.resize((_RESIZED, _RESIZED), Image.Resampling.BILINEAR) for image in crops]
    return cropped.worst(Difference.between(levels, np.array(resized)[:, :, ::-1]))


def _crop_with_pillow(file: bytes, origin: list[int]) -> Image.Image:
    top, left = origin
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    return upright.crop((left, top, left + _CROP, top + _CROP))
