import json
import subprocess
from types import SimpleNamespace

import pytest

from feedline_server.cli.bench.results import Quartiles, Setting
from feedline_server.cli.bench.sweep import tune
from support.servers import FEEDLINE


def test_tuning_a_real_server_names_its_flags_and_its_bottleneck(photos):
    flags = ["--tune", "--device=cpu", "--rounds=1", "--batches=2", "--batch-size=4", "--json"]
    report = json.loads(subprocess.check_output([*FEEDLINE, "bench", photos, *flags]))
    assert report["best_flags"] in [f"--threads {row['threads']}" for row in report["results"]]
    for result in report["results"]:
        assert {"storage", "decode", "transform", "network"} <= set(result["stage_ms_per_batch"])
        assert "waits" in result["verdict"]


@pytest.mark.parametrize(("peak", "found"), [(0.79, 0.8), (0.12, 0.12), (0.03, 0.04), (1, 1.0)])
def test_tuning_picks_the_fewest_threads_that_keep_up_and_then_the_best_load(peak, found):
    def simulated_gpu(settings):
        return [
            SimpleNamespace(
                engine="dali-gpu:0",
                threads=setting.threads,
                hw_decoder_load=setting.hw_decoder_load,
                images_per_second=Quartiles.of(
                    [min(setting.threads, 8) - abs((setting.hw_decoder_load or 0) - peak)]
                ),
            )
            for setting in settings
        ]

    _, flags = tune(simulated_gpu, Setting(64), cores=16)
    assert flags == f"--threads 8 --hw-decoder-load {found}"
