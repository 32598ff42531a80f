"""The job script and the training loop of docs/slurm.md, on the cluster that .ci/slurm starts."""

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from support.launchers import slurm_page_code
from support.servers import eventually

pytestmark = pytest.mark.timeout(900)

DEADLINE_SECONDS = 400
TRAINER = Path(__file__).with_name("slurm_trainer.py")
STEPS_BEFORE_PAUSE = 8


def run(*command):
    return subprocess.check_output(list(map(str, command)), text=True).strip()


class Job:
    """A job with one rank on each of two nodes."""

    def __init__(self, photos, folder, mode, *flags):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with .ci/slurm"
        self.folder = folder
        (folder / "job.sh").write_text(slurm_page_code("bash"))
        (folder / "loop.py").write_text(slurm_page_code("python"))
        flags = ("--parsable", "--chdir", folder, "--gpus-per-node=1", "--cpus-per-task=1", *flags)
        self.id = run("sbatch", *flags, folder / "job.sh", photos, TRAINER, folder, mode)

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", self.id))[1]

    def has_ended(self):
        return not run("squeue", "--noheader", "--jobs", self.id)

    def wait_for_pause(self):
        eventually(lambda: len(self.read("paused")) == 2 or self.has_ended(), DEADLINE_SECONDS)

    def finish(self):
        """Wait for the job, check that it left nothing, and return its state and exit code."""
        eventually(self.has_ended, DEADLINE_SECONDS)
        print(self.output())
        eventually(lambda: not self.processes())
        assert not list(Path("/tmp").glob(f"feedline-{self.id}-*"))
        return self.field("JobState"), self.field("ExitCode")

    def output(self):
        return (self.folder / f"slurm-{self.id}.out").read_text()

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("SLURM_JOB_ID") == self.id]

    def read(self, name):
        return [path.read_text().splitlines() for path in sorted(self.folder.glob(f"{name}-?"))]

    def assert_served_after(self, number):
        assert self.read("signal") == [[f"{number} 24"]] * 2


@pytest.fixture(scope="module")
def uninterrupted(photos, tmp_path_factory):
    job = Job(photos, tmp_path_factory.mktemp("whole"), "finish")
    assert job.finish() == ("COMPLETED", "0:0")
    samples = job.read("samples")
    assert [len(steps) for steps in samples] == [18, 18]
    assert samples[0] != samples[1]
    return samples


@pytest.mark.parametrize("flags", [["--signal=TERM"], []], ids=["TERM", "plain"])
def test_a_cancelled_job_checkpoints_and_the_next_job_resumes(
    flags, photos, tmp_path, uninterrupted
):
    job = Job(photos, tmp_path, "pause")
    job.wait_for_pause()
    run("scancel", *flags, job.id)
    state, _ = job.finish()
    # A torchrun that gets TERM itself exits with 1, even if its trainers exit with 0.
    ended = "COMPLETED" if os.environ["TRACKER"] == "cgroup" else "FAILED"
    assert state == (ended if flags else "CANCELLED")
    job.assert_served_after(signal.SIGTERM)
    assert job.output().count("INFO Stopped") == 2
    assert job.read("samples") == [steps[:STEPS_BEFORE_PAUSE] for steps in uninterrupted]
    resumed = Job(photos, tmp_path, "pause")
    assert resumed.finish() == ("COMPLETED", "0:0")
    assert resumed.read("samples") == uninterrupted


@pytest.mark.parametrize("sender", ["scancel", "time limit"])
def test_usr1_checkpoints_and_requeues(sender, photos, tmp_path, uninterrupted):
    job = Job(photos, tmp_path, "pause", "--time=60")
    job.wait_for_pause()
    if sender == "scancel":
        run("scancel", "--signal=USR1", job.id)
    else:
        # The limit is set only now, so that a slow start cannot miss the signal.
        minutes = int(job.field("RunTime").split(":")[1]) + 3
        run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={minutes}")
        eventually(lambda: job.field("Restarts") == "1", DEADLINE_SECONDS)
        eventually(lambda: job.field("JobState") != "COMPLETING", DEADLINE_SECONDS)
        run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert job.finish() == ("COMPLETED", "0:0")
    job.assert_served_after(signal.SIGUSR1)
    assert job.field("Restarts") == "1"
    assert job.read("samples") == uninterrupted


def test_a_failing_trainer_fails_the_job(photos, tmp_path):
    job = Job(photos, tmp_path, "fail")
    state, code = job.finish()
    assert state == "FAILED"
    assert code != "0:0"
    assert re.search(r"exitcode *: 7", job.output())
