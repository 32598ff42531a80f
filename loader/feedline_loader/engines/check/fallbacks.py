"""Finding the optimizations that work on this machine."""

from dataclasses import replace
from typing import Any

from feedline_loader.child_process import ChildFailed, ChildTimedOut
from feedline_loader.engines.check.decoder_log import share_on_cpu
from feedline_loader.engines.check.jpegs import FORMS
from feedline_loader.engines.check.trial import run_trial
from feedline_loader.engines.dali.pipelines import DeviceConfig
from feedline_protocol.errors import ServerError

# For each switch of DeviceConfig: its name in a warning, and what the engine does without it.
_OPTIMIZATIONS = {
    "registers_slots": ("Registered shared memory", "Batches take one more copy on the host"),
    "decodes_crops": ("Crop-only decoding", "Images are decoded first and then cropped"),
    "splices": ("Spliced input", "The decoder gets whole files"),
}


def check_config(config: DeviceConfig) -> tuple[DeviceConfig, list[str]]:
    """The config without the optimizations that fail, and a warning for each of them.

    Raises ServerError if the engine fails even with none of them.
    """
    failure_with_all = _find_failure(config)
    if failure_with_all is None:
        return config, []
    wanted = [switch for switch in _OPTIMIZATIONS if getattr(config, switch)]
    working = _with_switches(config, wanted, False)
    if failure := _find_failure(working) if wanted else failure_with_all:
        raise ServerError(
            f"the start-up check failed even without optimizations ({_text(failure)}); for a "
            "driver older than CUDA 13, install the 'server-cuda12' extra in place of 'server'"
        )
    # The first trial also loads the libraries from a cold disk, so its time-out proves nothing.
    # Any other failure stands, because a second try could hide a fault that comes and goes.
    known = {} if isinstance(failure_with_all, ChildTimedOut) else {config: failure_with_all}
    warnings = []
    # Each is tried on top of those that work, so the final combination has itself passed.
    for switch in wanted:
        candidate = _with_switches(working, [switch], True)
        if failure := known.get(candidate) or _find_failure(candidate):
            name, instead = _OPTIMIZATIONS[switch]
            warnings.append(
                f"{name} is off, because its start-up check failed: {_text(failure)}. "
                f"{instead}, which is slower. Run `feedline doctor --gpu` for a full report."
            )
        else:
            working = candidate
    return working, warnings


def _find_failure(config: DeviceConfig) -> ChildFailed | str | None:
    try:
        (result,) = run_trial(config, [FORMS])
    except ChildFailed as failure:
        return failure
    if not result.difference.is_small:
        return str(result.difference)
    # A few forms, such as CMYK, are always decoded on the CPU.
    if config.gpu is not None and share_on_cpu(result.decoders) > 0.5:
        return "nvJPEG left most of the images to the CPU's decoder"
    return None


def _text(failure: ChildFailed | str) -> str:
    return str(failure).rstrip(".")


def _with_switches(config: DeviceConfig, switches: list[str], value: bool) -> DeviceConfig:
    changes: dict[str, Any] = dict.fromkeys(switches, value)
    return replace(config, **changes)
