"""Recovering from bad samples: picking substitutes, and retrying images that DALI rejects."""

from collections import Counter
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from feedline_loader.engines.base import GPU_ADVICE, Engine, EngineFailure
from feedline_loader.images.prepare import transcode
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import ImageJob, Output
from feedline_loader.row_errors import BadRows
from feedline_loader.sources.base import Source
from feedline_protocol.errors import SampleError, ServerError
from feedline_protocol.framing import sendable, text_of
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import BadSample
from feedline_protocol.recipe import Recipe
from feedline_protocol.selection import Selection

_MAX_SUBSTITUTES_PER_ROW = 50
_MAX_REMEMBERED_FILES = 100_000


class Substitutes:
    """The sample ids of one batch, in which bad samples are replaced as they are found."""

    def __init__(self, recipe: Recipe, source: Source, selection: Selection, rows: Ids) -> None:
        self._recipe = recipe
        self._source = source
        self._selection = selection
        self._rows = rows
        self._attempts: Counter[int] = Counter()
        self.ids = rows[:, 2].copy()
        self.bad_samples: dict[int, BadSample] = {}

    def replace(self, reasons: dict[int, str]) -> None:
        for row, reason in sorted(reasons.items()):
            epoch, position, requested = self._rows[row, :, None]
            name = self._source.names(requested)[0]
            sample = BadSample(row, int(requested[0]), name, sendable(reason))
            self._attempts[row] += 1
            self._check_may_replace(self.bad_samples.setdefault(row, sample))
            draws = Draws(self._recipe.seed, epoch, position, "substitute", self._attempts[row])
            # Pick from the same split, so that no test sample leaks into training.
            self.ids[row] = self._selection.pick(draws.integers(self._selection.count))[0]

    def _check_may_replace(self, sample: BadSample) -> None:
        problem = f"Sample {sample.id}, {text_of(sample.name)!r}, is bad: {sample.reason}."
        if self._recipe.on_error == "raise":
            raise SampleError(f'{problem} Fix the sample, or set on_error="skip" or "replace".')
        if self._attempts[sample.row] > _MAX_SUBSTITUTES_PER_ROW:
            raise SampleError(
                f"{problem} {_MAX_SUBSTITUTES_PER_ROW} substitutes picked at random were bad too. "
                "Check that the data is still there."
            )


class RecoveringRunner:
    """Runs jobs on an engine. An image that DALI's decoder rejects is decoded by Pillow instead.

    One rejected image fails its whole job, which wastes the work on the other images. So a file
    that was rejected before is first tried alone, and a file that fails for every crop is not
    tried again. Neither shortcut changes the result.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._run = engine.new_runner()
        self._rejected_hashes: set[int] = set()
        self._permanent_errors: dict[bytes, str | None] = {}
        """By content digest: why a file always fails, or None if it fails only for some crops."""

    def __call__(self, job: ImageJob, outputs: dict[str, Output]) -> dict[str, float]:
        transcoded: set[int] = set()
        if self._rejected_hashes:
            job = self._transcode(job, self._recheck_known_files(job), transcoded)
        while True:
            try:
                return self._run(job, outputs)
            except EngineFailure as failure:
                # DALI's error names only one image. From the second failure on, probe them all:
                # that is faster than running the job again for each bad image.
                named = [] if transcoded else failure.failed_rows(job)
                if not (rejected := named or self._engine.find_undecodable_rows(job)):
                    raise self._engine_error(failure) from None
                job = self._transcode(job, rejected, transcoded)

    def _engine_error(self, failure: EngineFailure) -> ServerError:
        if self._engine.gpu_uuid is None:
            return ServerError(f"DALI failed on a batch whose images all decode: {failure}")
        return ServerError(
            "The GPU failed on a batch whose images all decode on the CPU, so the data is not at "
            f"fault. {GPU_ADVICE} DALI's error: {failure}"
        )

    def _recheck_known_files(self, job: ImageJob) -> list[int]:
        """The rows whose files were rejected before and are rejected again.

        Raises BadRows for files that are known to fail for every crop.
        """
        files = job.images
        rows = [row for row, file in enumerate(files) if _quick_hash(file) in self._rejected_hashes]
        errors = {row: self._permanent_errors.get(xxh3_128_digest(files[row])) for row in rows}
        if reasons := {row: reason for row, reason in errors.items() if reason}:
            raise BadRows(reasons)
        return [row for row in rows if self._engine.find_undecodable_rows(job.select([row]))]

    def _transcode(self, job: ImageJob, rejected: list[int], transcoded: set[int]) -> ImageJob:
        """The job with its rejected images rewritten by Pillow. Adds their rows to `transcoded`."""
        assert job.decode is not None
        images, reasons = list(job.images), {}
        for row in rejected:
            file = images[row]
            if len(self._rejected_hashes) < _MAX_REMEMBERED_FILES:
                self._rejected_hashes.add(_quick_hash(file))
            try:
                if row in transcoded:
                    raise SampleError("DALI cannot decode it")
                transcoded.add(row)
                images[row] = transcode(file, channels=job.decode.channels, exif=job.decode.exif)
            except SampleError as error:
                reasons[row] = str(error)
                digest, known = xxh3_128_digest(file), self._permanent_errors
                if digest not in known and len(known) < _MAX_REMEMBERED_FILES:
                    known[digest] = str(error) if self._always_fails(job.select([row])) else None
        if reasons:
            raise BadRows(reasons)
        return replace(job, images=images)

    def _always_fails(self, job: ImageJob) -> bool:
        """Whether the job's only image fails for every crop.

        Decoding starts at the first stored pixel, so if a crop of only that pixel fails, every crop
        fails. EXIF may move that pixel to any corner, so all four corners are tried.
        """
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            plan = ImagePlan(job.sizes, channels=1)
            plan.crop((job.sizes - 1) * corner, plan.broadcast(1))
            if not self._engine.find_undecodable_rows(replace(job, views={"": plan.view()})):
                return False
        return True


def _quick_hash(file: Any) -> int:
    """Hash only the length and the last bytes. A collision costs only one extra decode."""
    return hash((len(file), bytes(file[-32:])))
