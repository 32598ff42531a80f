"""A private server runs its owner's objects as the owner's process would."""

import signal
import stat
import subprocess
import sys
from pathlib import Path

from support.servers import eventually, is_running

SCRIPT = """
import os, sys, time
from feedline import Field, Loader, Recipe, ops, sources

def run(function):
    recipe = Recipe(sources.Folder(sys.argv[1]), [Field("label", [ops.Call(function)])], 24)
    loaders.append(Loader(recipe, server_options={"device": "cpu", "socket_mode": "666"}))
    print(loaders[-1].peek()["label"][-1], flush=True)

class Scale:
    def __call__(self, label):
        return label * FACTOR

loaders = []
for FACTOR in (10, 100):
    run(Scale())

# A notebook runs cells that have no file, and may define a name again.
for offset in (1, 2):
    exec(compile(f"def shift(label): return label + {offset}", "<cell>", "exec"))
    run(shift)

# These change after the server has started.
os.chdir("project")
sys.path.insert(0, "")
os.environ["GREETING"] = "hello"
import helpers
run(helpers.greet)

run(lambda _: f"{os.getpid()} {os.getppid()} {os.getpgrp()}")
list(loaders[-1])
print(*loaders[-1].stats()["batches_by_server"], flush=True)
time.sleep(300)
"""
HELPERS = """
import os

def greet(label):
    return os.environ["GREETING"] + " " + open("name.txt").read()
"""


def test_a_script_hands_over_its_objects_and_takes_the_workers_with_it(photos, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/helpers.py").write_text(HELPERS)
    (tmp_path / "project/name.txt").write_text("world")
    command = [sys.executable, "train.py", photos]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as script:
        try:
            *results, pids, address = [script.stdout.readline().strip() for _ in range(7)]
            assert results == ["20", "200", "3", "4", "hello world"]
            folder = Path(address.removeprefix("ipc://")).parent
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
            assert len(list(folder.glob("*.pickle"))) == 5
            assert all(map(is_running, pids.split()))
        finally:
            script.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids.split())) and not folder.exists())
