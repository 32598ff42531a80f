import json
import subprocess

import pytest
from PIL import Image
from typer.testing import CliRunner

from feedline import FeedlineError, presets
from feedline_server.cli import app
from feedline_server.cli.bench import synthetic
from support.servers import FEEDLINE

pytestmark = pytest.mark.slow

# A round has whole groups of batches, and every group size divides 4.
QUICK = ["--rounds", "2", "--batches", "4", "--size", "32"]
REPORT_KEYS = [
    "source",
    "synthetic",
    "recipe",
    "cores",
    "rounds",
    "results",
    "version",
    "best_flags",
]
RESULT_KEYS = [
    "loader",
    "samples",
    "batch_size",
    "threads",
    "clients",
    "engine",
    "transport",
    "images_per_second",
    "latency_p50_ms",
    "latency_p99_ms",
    "batches_timed",
    "cpu_ms_per_image",
    "feedline_ratio",
    "hw_decoder_load",
    "stage_ms_per_batch",
    "bottleneck",
    "verdict",
]


def bench(*flags):
    done = subprocess.run([*FEEDLINE, "bench", *map(str, flags)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_without_a_source_it_says_that_the_photos_are_synthetic():
    text = bench(*QUICK[:4], "--batch-size", 4, "--device", "cpu", "--threads", 1)
    assert "512 synthetic JPEGs" in text
    assert "threads 1" in text
    assert "shared memory" in text


def test_the_ratio_to_dali_is_taken_round_by_round(photos, server, tmp_path):
    flags = ["--batch-size", 4, "--compare", "dali", "--json", "--plot", tmp_path / "chart.png"]
    report = json.loads(bench(photos, "--server", server, *QUICK, *flags))
    ours, dali = report["results"]
    assert (report["synthetic"], ours["samples"], ours["batches_timed"]) == (False, 24, 8)
    assert (dali["loader"], dali["threads"]) == ("dali", ours["threads"])
    pairs = zip(*(result["images_per_second"]["rounds"] for result in (ours, dali)), strict=True)
    assert dali["feedline_ratio"]["rounds"] == [a / b for a, b in pairs]
    assert ours["cpu_ms_per_image"] > 0
    assert list(report) == REPORT_KEYS
    assert list(ours) == list(dali) == RESULT_KEYS
    assert list(ours["images_per_second"]) == ["median", "low", "high", "rounds"]
    with Image.open(tmp_path / "chart.png") as chart:
        assert chart.format == "PNG"


def test_a_recipe_file_is_swept_over_every_combination(photos, server, tmp_path):
    file = tmp_path / "recipe.toml"
    file.write_text(presets.imagenet_eval(photos, batch_size=None, size=32).to_toml())
    flags = ["--batch-size", "4,32", "--clients", "1", "--clients", "2", "--json", *QUICK[:4]]
    results = json.loads(bench("--recipe", file, "--server", server, *flags))["results"]
    settings = [(result["batch_size"], result["clients"]) for result in results]
    assert settings == [(4, 1), (4, 2), (32, 1), (32, 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--compare dali,ffcv", "not 'ffcv'"),
        ("--batch-size 4,0", "--batch-size takes whole numbers"),
        ("--seconds 1 --batches 2", "Give one of them"),
        ("--server-option threads", "NAME=VALUE"),
        ("--server-option thraeds=2", "thraeds"),
        ("--recipe trian", "train, eval or"),
        ("--dtype float7", "float7"),
        ("--plot chart.doc", "--plot takes"),
        ("--server {server} --threads 2", "private server"),
        ("--server {server}", "does not exist"),
        ("--server ipc://{folder}/nobody --timeout 0.3", "No server has answered"),
    ],
)
def test_bad_arguments_are_explained(flags, message, server, tmp_path):
    words = flags.format(server=server, folder=tmp_path).split()
    error = CliRunner().invoke(app, ["bench", str(tmp_path / "missing"), *words]).exception
    assert isinstance(error, FeedlineError)
    assert message in str(error)


def test_synthetic_photos_have_imagenets_mean_file_size(tmp_path):
    synthetic.write_photos(tmp_path, 44)
    sizes = [path.stat().st_size for path in tmp_path.glob("*/*.jpg")]
    assert len(sizes) == 44
    assert 100_000 < sum(sizes) / 44 < 120_000
