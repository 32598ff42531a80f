import json
import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil

import feedline
from feedline import presets
from support.batches import ids_of
from support.images import write_learnable_folders
from support.servers import eventually
from support.shared import REPOSITORY

RANK = """
import json, sys
from mindspore import communication
import feedline.mindspore
from feedline import presets

recipe = presets.convmixer(sys.argv[1], batch_size=4, size=8)
data = feedline.mindspore.dataset(recipe, sys.argv[2], output="ids")
communication.init("mccl")
print("ids", json.dumps([id for (ids,) in data for id in ids.tolist()]), flush=True)
"""

FORK_AND_LEAVE = """
import multiprocessing, sys, psutil
import feedline.mindspore
from feedline import presets

recipe = presets.convmixer(sys.argv[1], batch_size=4, size=64)
data = feedline.mindspore.dataset(recipe, output=("image", "ids"))

def check_whole(rows):
    assert sorted(id for _, ids in rows for id in ids.tolist()) == list(range(24))

def in_the_child():
    check_whole(data.create_tuple_iterator(output_numpy=True))
    print("forked", flush=True)

rows = data.create_tuple_iterator(output_numpy=True)
first = next(rows)
child = multiprocessing.get_context("fork").Process(target=in_the_child)
child.start()
child.join()
check_whole([first, *rows])
check_whole(data.map(lambda x: x + 1, "image", num_parallel_workers=2, python_multiprocessing=True))

held = [iter(data), data.repeat().map(lambda x: x, "image").create_tuple_iterator()]
batches = [next(each) for each in held]
print("children", *(each.pid for each in psutil.Process().children(recursive=True)))
"""


def test_it_survives_forks_and_an_exit_with_iterators_half_way(photos):
    command = [sys.executable, "-c", FORK_AND_LEAVE, photos]
    output = subprocess.check_output(command, text=True, timeout=200)
    assert "forked" in output
    children = re.search("children (.+)", output)[1].split()
    eventually(lambda: not any(psutil.pid_exists(int(child)) for child in children))


def test_ranks_come_from_the_communication_module(photos, server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    cluster = {"MS_WORKER_NUM": "2", "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": port}
    with ExitStack() as stack:
        nodes = []
        for role in ("MS_WORKER", "MS_WORKER", "MS_SCHED"):
            node = subprocess.Popen(
                [sys.executable, "-c", RANK, photos, server],
                env={**os.environ, **cluster, "MS_ROLE": role},
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                text=True,
            )
            nodes.append(stack.enter_context(node))
            stack.callback(node.kill)
        outputs = [node.communicate(timeout=200)[0] for node in nodes[:2]]
    shares = [json.loads(re.search(r"ids (\[.*\])", output)[1]) for output in outputs]
    recipe = presets.convmixer(photos, batch_size=4, size=8)
    expected = [ids_of(feedline.Loader(recipe, server, rank=rank, world_size=2)) for rank in (0, 1)]
    assert sorted(shares) == sorted(expected)


def test_the_example_learns_and_resumes(tmp_path, server, monkeypatch, capsys):
    script = str(REPOSITORY / "examples" / "convmixer_mindspore.py")
    source = str(write_learnable_folders(tmp_path / "data"))
    flags = ["--server", server, "--batch-size=8", "--size=16", f"--checkpoint={tmp_path}/a.ckpt"]
    for epochs in (3, 4):
        monkeypatch.setattr(sys, "argv", [script, source, f"--epochs={epochs}", *flags])
        runpy.run_path(script, run_name="__main__")
    lines = re.findall(r"epoch (\d) loss (\S+)", capsys.readouterr().out)
    assert [epoch for epoch, _ in lines] == ["0", "1", "2", "3"]
    assert float(lines[-1][1]) < float(lines[0][1]) / 2
