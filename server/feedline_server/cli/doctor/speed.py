"""The acceptance check of speed: `feedline bench --compare dali`, with a floor."""

from feedline import presets
from feedline_server.cli.bench import baselines, sweep
from feedline_server.cli.bench.feedline_client import ServerSettings
from feedline_server.cli.bench.results import Setting
from feedline_server.cli.bench.rounds import RoundLength
from feedline_server.cli.doctor.finding import Finding
from feedline_server.cli.doctor.serving import server_options

# As fractions of plain DALI's images per second.
_FLOOR, _TARGET = 0.5, 0.95


def check_speed(
    gpu: int | None, photos: str, batch_size: int, rounds: int, seconds_per_round: float
) -> list[Finding]:
    feedline, dali = sweep.compare(
        presets.imagenet_train(photos, batch_size=batch_size, dtype="uint8"),
        {"dali": baselines.find_baseline("dali")},
        [Setting(batch_size)],
        ServerSettings(options=server_options(gpu)),
        rounds,
        RoundLength(seconds_per_round),
    )
    rates = feedline.images_per_second.median, dali.images_per_second.median
    return [judge_speed(*rates, f"{feedline.engine}, uint8, batches of {batch_size}")]


def judge_speed(rate: float, dali_rate: float, setting: str) -> Finding:
    ratio = rate / dali_rate
    detail = f"{rate:,.0f} images/s, {ratio:.0%} of plain DALI's {dali_rate:,.0f} ({setting})"
    if ratio >= _TARGET:
        return Finding("Speed", "ok", detail)
    fix = "Run `feedline bench --device gpu --tune` to find faster settings."
    return Finding("Speed", "note" if ratio >= _FLOOR else "problem", detail, fix)
