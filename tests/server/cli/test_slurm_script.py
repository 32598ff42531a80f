"""The manual's batch script, on one machine. The launchers only run what they are given."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.shared import REPOSITORY

LAUNCHER = '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nexec {} "$@"\n'
TRAINER = """
import os, sys, feedline
with feedline.Loader(feedline.presets.imagenet_eval(".", batch_size=8)) as loader:
    print(sum(len(batch.ids) for batch in loader), os.environ["FEEDLINE_SERVER"], sys.argv[1])
sys.exit(7)
"""


def test_a_job_reads_from_its_own_server_and_ends_as_its_trainer_did(photos, tmp_path):
    (script,) = re.findall(r"```bash\n(.*?)```", (REPOSITORY / "docs/slurm.md").read_text(), re.S)
    for name, text in {
        "job.sh": script,
        "srun": LAUNCHER.format(""),
        "torchrun": LAUNCHER.format("python"),
        "train.py": TRAINER,
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "41",
        "SLURM_NNODES": "1",
        "SLURM_CPUS_PER_TASK": "2",
        "SLURMD_NODENAME": "localhost",
    }
    command = [tmp_path / "job.sh", photos, tmp_path / "train.py", "two words"]
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert job.returncode == 7, job.stderr
    read = re.search(r"^24 ipc://(/tmp/feedline-41-\w+)/server two words$", job.stdout, re.M)
    assert not Path(read[1]).exists()
    assert "Stopped" in job.stderr
