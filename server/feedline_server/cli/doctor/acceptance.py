"""The acceptance run of `feedline doctor --gpu`.

Everything that uses the GPU runs in subprocesses, so a crash or a hang is reported like any other
problem. With `gpu=None`, DALI on the CPU stands in for the GPU, which lets the tests run this code.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from feedline_loader.child_process import ChildFailed, call_in_child
from feedline_loader.cores import available_cores
from feedline_loader.engines.check.decoder_log import HARDWARE_DECODER, share_on_cpu
from feedline_loader.engines.check.fallbacks import check_config
from feedline_loader.engines.check.jpegs import FORMS
from feedline_loader.engines.check.trial import TrialResult, run_trial
from feedline_loader.engines.cuda_driver import Gpu
from feedline_loader.engines.dali.nvjpeg import nvjpeg_decodes_crops, nvjpeg_version
from feedline_loader.engines.dali.pipelines import DeviceConfig
from feedline_protocol.errors import ServerError
from feedline_server.cli.bench.synthetic import write_photos
from feedline_server.cli.common.terminal import ShowProgress
from feedline_server.cli.doctor.finding import Finding
from feedline_server.cli.doctor.serving import check_serving
from feedline_server.cli.doctor.speed import check_speed

_TIME_LIMIT_SECONDS = 300
# A server that the environment names would be tested in place of this GPU.
_NO_SHARED_SERVER = {"FEEDLINE_SERVER": "", "FEEDLINE_KEY": ""}
_MAY_DECODE_ON_CPU = ("rotated", "CMYK", "mixed")


@dataclass(frozen=True)
class Effort:
    batch_size: int = 256
    rounds: int = 5
    seconds_per_round: float = 2.0


_TWO_MINUTES = Effort()


def run_acceptance(
    gpu: int | None, show_progress: ShowProgress, effort: Effort = _TWO_MINUTES
) -> list[Finding]:
    show_progress("Decoding each form of JPEG", 0, None)
    try:
        config, fallbacks = check_config(DeviceConfig(available_cores(), gpu))
    except ServerError as error:
        return [Finding("Start-up check", "problem", str(error))]
    card = "none; the CPU stands in" if gpu is None else f"gpu:{gpu}, {Gpu(gpu).name}"
    findings = [Finding("Tested GPU", "ok", card)]
    findings += [Finding("Start-up check", "problem", warning) for warning in fallbacks]
    if not fallbacks:
        findings.append(Finding("Start-up check", "ok", "passed with no fallback"))
    findings += [_check_nvjpeg(), *_check_forms(config)]
    with tempfile.TemporaryDirectory(prefix="feedline-doctor-") as folder:
        photos = f"{folder}/photos"
        write_photos(Path(photos), 2 * effort.batch_size)
        common = [gpu, photos, effort.batch_size]
        show_progress("Reading batches from a server", 0, None)
        findings += _check_in_child("Server", check_serving, [*common, folder])
        show_progress("Timing Feedline and plain DALI", 0, None)
        timing = [effort.rounds, effort.seconds_per_round]
        findings += _check_in_child("Speed", check_speed, [*common, *timing])
    return findings


def _check_nvjpeg() -> Finding:
    """The copy that gets loaded, which may not be the one that pip installed."""
    version = ".".join(map(str, nvjpeg_version() or ["unknown"]))
    if nvjpeg_decodes_crops():
        return Finding("nvJPEG", "ok", f"version {version}, which decodes crops")
    return Finding(
        "nvJPEG", "note", f"version {version}; crop-only decoding is off, and needs 13.2"
    )


def _check_forms(config: DeviceConfig) -> Iterator[Finding]:
    batches = {form: (form,) for form in FORMS} | {"mixed": FORMS}
    try:
        results = run_trial(config, list(batches.values()))
    except ChildFailed as failure:
        yield Finding("JPEG forms", "problem", str(failure))
        return
    for form, result in zip(batches, results, strict=True):
        yield judge_form(form, result, on_gpu=config.gpu is not None)
    if sum((result.decoders for result in results), Counter[str]())[HARDWARE_DECODER]:
        yield Finding("Hardware decoder", "ok", "used")
    else:
        detail = "not used: the card has none, or nvJPEG cannot load libnvcuvid"
        yield Finding("Hardware decoder", "note", detail)


def judge_form(form: str, result: TrialResult, on_gpu: bool) -> Finding:
    decoders = ", ".join(f"{count} by {name}" for name, count in result.decoders.most_common())
    detail = f"{decoders or 'the decoder is unknown'}; {result.difference}"
    is_on_gpu = result.decoders and not share_on_cpu(result.decoders)
    if on_gpu and not is_on_gpu and form not in _MAY_DECODE_ON_CPU:
        return Finding(f"JPEG, {form}", "problem", f"not all decoded on the GPU: {detail}")
    return Finding(f"JPEG, {form}", "ok" if result.difference.is_small else "problem", detail)


def _check_in_child(
    topic: str, check: Callable[..., list[Finding]], arguments: list[object]
) -> list[Finding]:
    name = f"{check.__module__}:{check.__name__}"
    try:
        findings, _ = call_in_child(name, arguments, _TIME_LIMIT_SECONDS, _NO_SHARED_SERVER)
    except ChildFailed as failure:
        return [Finding(topic, "problem", str(failure))]
    return msgspec.convert(findings, list[Finding])
