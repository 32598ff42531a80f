"""The two ranks of a real TensorFlow or Paddle job compare their loaders."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.slow

SAMPLES = 96
HABITS = """
import json, os, pathlib, sys, time
import feedline

server, photos = sys.argv[1:]
paths = sorted(map(str, pathlib.Path(photos).glob("*/*.jpg"))) * 4

def recipe(seed):
    source = feedline.sources.Items(paths)
    return feedline.presets.imagenet_train(source, batch_size=1, size=8, seed=seed)

def train(data, steps=49, pause=0):
    # Two epochs, with the ranks in step. Every rank runs the same collectives, even on an error.
    seen, error = [], None
    for epoch in range(2):
        batches = iter(prefetched(data))
        for step in range(steps):
            try:
                if not error and (ids := next(batches, None)) is not None:
                    seen += [(epoch, int(id)) for id in ids]
            except Exception as raised:
                error = str(raised)
            if total(bool(error)) == 2:
                return error
            time.sleep(pause)
        del batches
    return error or seen

def on_rank_0(seed, habit, pause=PAUSE):
    data = load(recipe(seed))
    if rank == 0:
        habit(data)
    return train(data, pause=pause)

outcomes = {
    "look": on_rank_0(1, lambda data: next(iter(data))),
    "set_epoch": on_rank_0(2, lambda data: getattr(data, "loader", data).set_epoch(5)),
    "peek": on_rank_0(3, lambda data: getattr(data, "loader", data).peek(), pause=0),
    "break": train(load(recipe(4)), steps=36),
    "seed": train(load(recipe(10 + rank)), pause=PAUSE),
}
with open(f"{rank}.json", "w") as file:
    json.dump(outcomes, file)
"""

TENSORFLOW = """
import tensorflow as tf
import feedline.tensorflow

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
PAUSE = 0
load = lambda recipe: feedline.tensorflow.dataset(recipe, server, output="ids")
# The ranks read ahead by different amounts, as they do when the depth is tuned automatically.
prefetched = lambda data: data.prefetch(1 + 8 * rank)

def total(flag):
    return int(strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0 * flag)), None))
"""

PADDLE = """
import paddle
import feedline.paddle

paddle.distributed.init_parallel_env()
rank = paddle.distributed.get_rank()
PAUSE = 0.2  # Reports travel on a thread, so a loop that should fail must last until they arrive.
load = lambda recipe: feedline.paddle.Loader(recipe, server, output="ids")
prefetched = lambda data: data

def total(flag):
    paddle.distributed.all_reduce(value := paddle.to_tensor([1.0 * flag]))
    return int(value.item())
"""

# Rank 0 hosts the store, and exits while rank 1 is in a loop and has another loader to start.
OUTLIVE_RANK_0 = """
batches = iter(feedline.Loader(recipe(20), server, output="ids"))
next(batches)
total(False)
if rank == 1:
    while not os.path.exists("rank 0 exited"):
        time.sleep(0.02)
    assert 1 + len(list(batches)) == len(list(load(recipe(21)))) == 48
"""


def free_addresses():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]


def run_job(program, environments, server, photos, folder):
    with ExitStack() as stack:
        ranks = []
        for environment in environments:
            command = [sys.executable, "-c", program, server, photos]
            rank = subprocess.Popen(command, env=os.environ | environment, cwd=folder)
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        assert ranks[0].wait(300) == 0
        (folder / "rank 0 exited").touch()
        assert ranks[1].wait(300) == 0
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def check(ranks):
    for rank, outcomes in enumerate(ranks):
        assert "rank 0 began its loop in epoch 1" in outcomes["look"]
        assert "peek()" in outcomes["look"]
        assert "rank 0 began its loop in epoch 5" in outcomes["set_epoch"]
        assert f"seed is {11 - rank} on rank {1 - rank}" in outcomes["seed"]
    peek, cut = (sorted(map(tuple, ranks[0][name] + ranks[1][name])) for name in ("peek", "break"))
    assert peek == [(epoch, id) for epoch in range(2) for id in range(SAMPLES)]
    assert len(cut) == len(set(cut)) == 2 * 2 * 36


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs tensorflow")
def test_tensorflow_workers_that_disagree_are_stopped(photos, server, tmp_path):
    cluster = {"worker": free_addresses()}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": rank}} for rank in range(2)]
    environments = [{"TF_CONFIG": json.dumps(task)} for task in tasks]
    check(run_job(TENSORFLOW + HABITS, environments, server, photos, tmp_path))


@pytest.mark.skipif(not find_spec("paddle"), reason="needs paddle")
def test_paddle_ranks_that_disagree_are_stopped(photos, server, tmp_path):
    addresses = free_addresses()
    environments = [
        {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": "2",
            "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses),
            "PADDLE_CURRENT_ENDPOINT": address,
            "PADDLE_DISTRI_BACKEND": "gloo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        for rank, address in enumerate(addresses)
    ]
    check(run_job(PADDLE + HABITS + OUTLIVE_RANK_0, environments, server, photos, tmp_path))
