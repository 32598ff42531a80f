"""The manual's job script with stand-ins for srun and torchrun. .ci/slurm runs the real ones."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.launchers import slurm_page_code

LAUNCHER = '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\n{} "$@"\n'
TRAINER = """
import os, signal, sys, time, feedline
received = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
with feedline.Loader(feedline.presets.imagenet_eval(".", batch_size=8), timeout=20) as loader:
    print("trainer", os.environ["FEEDLINE_SERVER"], sys.argv[1], flush=True)
    for _ in range(2):
        while not received:
            time.sleep(0.05)
        time.sleep(0.5)  # A server that has taken the signal refuses requests by then.
        print("trainer", received.pop(), sum(len(batch.ids) for batch in loader), flush=True)
sys.exit(7)
"""


def test_signals_reach_the_trainer_while_its_server_keeps_serving(photos, tmp_path):
    for name, text in {
        "job.sh": slurm_page_code("bash"),
        "srun": LAUNCHER.format("exec"),
        # Like torchrun, this waits for its trainer after TERM, and has no handler for USR1.
        "torchrun": LAUNCHER.format("trap : TERM; python"),
        "train.py": TRAINER,
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "41",
        "SLURM_NNODES": "1",
        "SLURM_CPUS_PER_TASK": "2",
        "SLURM_GPUS_ON_NODE": "1",
    }
    command = [tmp_path / "job.sh", photos, tmp_path / "train.py", "two words"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        reports = (line for line in job.stdout if line.startswith("trainer"))
        started = re.search(r"ipc://(/tmp/feedline-41-\w+)/server two words$", next(reports))
        (task,) = psutil.Process(job.pid).children()
        processes = [task, *task.children(recursive=True)]
        try:
            for number in (signal.SIGUSR1, signal.SIGTERM):
                # Some clusters signal only the task, and others all its processes. This is the
                # worst of both: all get the signal except the trainer.
                for process in [task, *task.children()]:
                    process.send_signal(number)
                assert next(reports) == f"trainer {number.name} 24\n"
            assert job.wait(60) == 7
            assert not Path(started[1]).exists()
            assert not any(process.is_running() for process in processes)
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
