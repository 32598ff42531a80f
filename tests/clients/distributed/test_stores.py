"""The two ranks of a real job with TensorFlow or Paddle loaders compare those loaders."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SAMPLES = 96
HABITS = """
import itertools, json, os, pathlib, sys, time, warnings
import feedline

warned = []
warnings.simplefilter("ignore")
warnings.filterwarnings("always", ".*disagree", feedline.FeedlineWarning)
warnings.showwarning = lambda message, *_: warned.append(str(message))

server, photos = sys.argv[1:]
paths = sorted(map(str, pathlib.Path(photos).glob("*/*.jpg"))) * 4

def recipe(seed, batch_size=1):
    source = feedline.sources.Items(paths)
    return feedline.presets.imagenet_train(source, batch_size=batch_size, size=8, seed=seed)

def train(data, steps=49, pause=0, awaited="The ranks"):
    # Two epochs with the ranks in step. Returns the samples seen and the warnings.
    seen = []
    warned.clear()
    for epoch in range(2):
        for ids in itertools.islice(prefetched(data), steps):
            seen += [(epoch, int(id)) for id in ids]
            if total(any(awaited in each for each in warned)) < 2:
                time.sleep(pause)
    return seen, warned.copy()

def on_rank_0(seed, habit, pause=PAUSE, batch_size=1):
    data = load(recipe(seed, batch_size))
    if rank == 0:
        habit(data)
    return train(data, pause=pause)

def preview_on_rank_0(seed, habit, pause=PAUSE):
    if rank == 0:
        next(iter(load(recipe(seed + 100))))
    return on_rank_0(seed, habit, pause)

outcomes = {
    "look": on_rank_0(1, lambda data: next(iter(data))),
    "short look": on_rank_0(7, lambda data: next(iter(data)), 3 * PAUSE, batch_size=6),
    "set_epoch": on_rank_0(2, lambda data: getattr(data, "loader", data).set_epoch(5)),
    "peek": on_rank_0(3, lambda data: getattr(data, "loader", data).peek(), pause=0),
    "break": train(load(recipe(4)), steps=36),
    "seed": train(load(recipe(10 + rank)), pause=PAUSE, awaited="seed is"),
    **more_habits(),
    # These two come last, because they pair each later loader with another one of rank 0.
    "preview": preview_on_rank_0(5, lambda data: None, pause=0),
    "preview, look": preview_on_rank_0(6, lambda data: next(iter(data))),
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
def prefetched(data):
    if isinstance(data, tf.data.Dataset):
        return data.prefetch(1 + 8 * rank)
    return (strategy.experimental_local_results(ids)[0] for ids in data)

def distributed(seed, look=False):
    def make(context):
        data = feedline.tensorflow.dataset(
            recipe(seed), server, output="ids", input_context=context
        )
        if look:
            next(iter(data))
        return data

    return strategy.distribute_datasets_from_function(make)

def more_habits():
    return {
        "distributed": train(distributed(30)),
        "distributed break": train(distributed(31), steps=40),
        "distributed look": train(distributed(32, look=rank == 0)),
    }

def total(flag):
    return int(strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0 * flag)), None))
"""

PADDLE = """
import paddle
import feedline.paddle

paddle.distributed.init_parallel_env()
rank = paddle.distributed.get_rank()
PAUSE = 0.2  # Reports travel on a thread, so a loop that should warn must last until they arrive.
load = lambda recipe: feedline.paddle.Loader(recipe, server, output="ids")
prefetched = lambda data: data
more_habits = dict

def total(flag):
    paddle.distributed.all_reduce(value := paddle.to_tensor([1.0 * flag]))
    return int(value.item())
"""

# As in a job of Keras on its PyTorch backend. Both ranks break after the same step, but only rank 1
# has read ahead, and rank 1 is still in that loop when rank 0 is in the next.
TENSORFLOW_IN_TORCH = """
import json, sys, warnings
import torch.distributed as distributed
import feedline, feedline.tensorflow

server, photos = sys.argv[1:]
distributed.init_process_group("gloo")
rank = distributed.get_rank()
warnings.filterwarnings("error", ".*disagree")
recipe = feedline.presets.imagenet_train(photos, batch_size=1, size=8)
data = feedline.tensorflow.dataset(recipe, server, output="ids")
batches = iter(data)
for _ in range(2 + 4 * rank):
    next(batches)
distributed.barrier()
if rank == 0:
    del batches
    steps = len(list(data))
distributed.barrier()
if rank == 1:
    del batches
    steps = len(list(data))
with open(f"{rank}.json", "w") as file:
    json.dump(steps, file)
distributed.barrier()
distributed.destroy_process_group()
"""

# Rank 0 hosts the store, and exits while rank 1 is in a loop and has another loader to start.
OUTLIVE_RANK_0 = """
batches = iter(load(recipe(20)))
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
        assert ranks[0].wait(900) == 0
        (folder / "rank 0 exited").touch()
        assert ranks[1].wait(900) == 0
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def samples(ranks, habit):
    return sorted(tuple(each) for outcomes in ranks for each in outcomes[habit][0])


def check_silent(ranks, habit, steps=SAMPLES // 2):
    assert [outcomes[habit][1] for outcomes in ranks] == [[], []]
    assert len(samples(ranks, habit)) == len(set(samples(ranks, habit))) == 2 * 2 * steps


def check_warned(outcomes, habit, text):
    seen, (warning,) = outcomes[habit]
    assert text in warning
    assert len(seen) == SAMPLES


def check(ranks):
    for rank, outcomes in enumerate(ranks):
        check_warned(outcomes, "look", "rank 0 began its loop in epoch 1")
        check_warned(outcomes, "short look", "rank 0 began its loop in epoch")
        check_warned(outcomes, "set_epoch", "rank 0 began its loop in epoch 5")
        check_warned(outcomes, "seed", f"seed is {11 - rank} on rank {1 - rank}")
        # A false alarm about rank 0's own loader does not end the check.
        assert "rank 0 began its loop in epoch 1" in outcomes["preview, look"][1][-1]
    check_silent(ranks, "peek")
    check_silent(ranks, "break", steps=36)
    assert samples(ranks, "preview") == [(epoch, id) for epoch in range(2) for id in range(SAMPLES)]


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs tensorflow")
def test_tensorflow_workers_that_disagree_are_warned(photos, server, tmp_path):
    cluster = {"worker": free_addresses()}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": rank}} for rank in range(2)]
    environments = [{"TF_CONFIG": json.dumps(task)} for task in tasks]
    ranks = run_job(TENSORFLOW + HABITS + OUTLIVE_RANK_0, environments, server, photos, tmp_path)
    check(ranks)
    check_silent(ranks, "distributed")
    check_silent(ranks, "distributed break", steps=40)
    for outcomes in ranks:
        check_warned(outcomes, "distributed look", "rank 0 began its loop in epoch 1")


@pytest.mark.skipif(not (find_spec("tensorflow") and find_spec("torch")), reason="needs both")
def test_reading_ahead_is_allowed_for_in_a_pytorch_process_group(photos, server, tmp_path):
    host, port = free_addresses()[0].split(":")
    job = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    environments = [job | {"RANK": str(rank)} for rank in range(2)]
    assert run_job(TENSORFLOW_IN_TORCH, environments, server, photos, tmp_path) == [12, 12]


@pytest.mark.skipif(not find_spec("paddle"), reason="needs paddle")
def test_paddle_ranks_that_disagree_are_warned(photos, server, tmp_path):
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
