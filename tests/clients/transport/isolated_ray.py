"""A real Ray cluster of three nodes, on the loopback of a network namespace."""

import inspect
import json
import math
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from feedline import (
    AccessError,
    FeedlineError,
    Loader,
    RecipeError,
    ServerError,
    ServerUnavailableError,
)
from support.images import write_learnable_folders
from support.long_epoch import DEADLINE_SECONDS, LongEpoch, long_recipe
from support.ray_environment import command, ray_environment
from support.servers import FEEDLINE, eventually

pytestmark = [
    pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning"),
    pytest.mark.timeout(900),
]

HEAD, SECOND, THIRD = "127.0.0.1", "127.0.0.2", "127.0.0.3"
EXAMPLE = Path(__file__).parents[3] / "examples" / "train_ray.py"
SMALL = {"num_cpus": 1, "object_store_memory": 80 * 2**20}


@pytest.fixture(scope="module")
def cluster():
    with ray_environment():
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        head = {"include_dashboard": False, "no_monitor": True}
        cluster.add_node(node_ip_address=HEAD, **head, **SMALL)
        # The autoscaler starts its nodes with this variable. Ray does not check that GPUs exist.
        with patch.dict(os.environ, RAY_NODE_TYPE_NAME="worker"):
            cluster.add_node(node_ip_address=SECOND, num_gpus=2, **SMALL)
        os.environ["RAY_ADDRESS"] = cluster.address
        ray.init()
        yield cluster
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def on_ray(cluster):
    import feedline.ray

    yield feedline.ray
    eventually(lambda: not server_processes(), DEADLINE_SECONDS)
    # Ray frees an actor's name some time after the actor is killed, and the next test reuses it.
    eventually_raises(ServerUnavailableError, "no servers named 'feedline'", feedline.ray.find)


def eventually_raises(kind, message, call):
    def raises():
        try:
            call()
        except FeedlineError as error:
            return isinstance(error, kind) and message in str(error)

    eventually(raises, DEADLINE_SECONDS)


def server_processes(containing=""):
    found = []
    for process in psutil.Process(1).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if re.search(f"-m feedline_server serve .*{containing}", " ".join(process.cmdline())):
                found.append(process)
    return found


def test_every_sample_comes_once_while_servers_and_nodes_come_and_go(cluster, on_ray, photos):
    def on(node):
        return next((address for address in servers.addresses() if f"//{node}:" in address), None)

    with (
        on_ray.start(photos, options={"device": "cpu"}) as servers,
        Loader(
            long_recipe(photos), servers, shared_memory=False, timeout=DEADLINE_SECONDS
        ) as loader,
    ):
        epoch = LongEpoch(loader)
        epoch.until_served_by(on(HEAD), on(SECOND))
        keyless = Loader(loader.recipe, on(HEAD), timeout=2)
        eventually_raises(AccessError, "wants a key", lambda: len(keyless))
        with pytest.raises(ServerError, match="choose another name"):
            on_ray.start(photos)

        # A new node gets a server, a dead server is replaced, and so is one whose actor dies.
        third = cluster.add_node(node_ip_address=THIRD, **SMALL)
        (killed,), (orphaned,) = server_processes(HEAD), server_processes(SECOND)
        killed.kill()
        orphaned.parent().kill()
        eventually(
            lambda: [state.failures for state in servers.states()] == [1, 1, 0], DEADLINE_SECONDS
        )
        servers.wait()
        assert orphaned not in server_processes()
        epoch.until_served_by(on(HEAD), on(SECOND), on(THIRD))

        command("remove", SECOND)
        cluster.remove_node(third, allow_graceful=False)
        epoch.until(lambda: servers.addresses() == [on(HEAD)] and len(server_processes()) == 1)
        assert command("add", SECOND) == command("addresses") == f"{on(HEAD)},{on(SECOND)}"
        epoch.until_served_by(on(SECOND))
        epoch.finish()
    eventually_raises(ServerUnavailableError, "no servers named 'feedline'", on_ray.find)
    assert not list(Path(os.environ["TMPDIR"]).glob("feedline-*/server.key"))


def test_the_commands_run_a_server_for_each_gpu_until_it_is_unused(on_ray, photos, tmp_path):
    flags = ["--per", "gpu", "--port", "5600", "--option", "device=auto", "--option", "cache=1MB"]
    starting = [*FEEDLINE, "ray", "start", "--root", photos, "--idle-timeout", "5", *flags]
    listed = subprocess.check_output(starting, text=True).strip().split(",")
    assert listed == [f"tcp://{SECOND}:5600", f"tcp://{SECOND}:5601"]
    command("key", tmp_path / "key")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600

    # One server keeps running, and a loader that connects to it brings back the other.
    eventually(lambda: len(server_processes()) == 1, DEADLINE_SECONDS)
    assert [state.idle for state in on_ray.find().states()] == [False, True]
    with Loader(long_recipe(photos), listed, key=tmp_path / "key") as loader:
        LongEpoch(loader).until_served_by(*listed)
        for number in range(2):
            (process,) = server_processes(f"--device=auto:{number} .*:560{number}")
            visible = process.environ().get("CUDA_VISIBLE_DEVICES")
            assert visible == os.getenv("CUDA_VISIBLE_DEVICES")
        states = json.loads(command("addresses", "--json"))["servers"]
    assert [state["address"] for state in states] == listed
    assert not any(state["failures"] for state in states)
    command("stop")


def test_what_cannot_work_is_refused_with_the_reason(on_ray, photos):
    for arguments, reason in [
        ({"nodes": ["elsewhere"]}, f"no node 'elsewhere'. It has: {HEAD}, {SECOND}"),
        ({"resource": "disks"}, "has the resource disks"),
        ({"nodes": [HEAD], "per": "gpu"}, "GPU"),
        ({"options": {"bind": "ipc://x"}}, "Use port="),
        ({"idle_timeout": 0}, "at least 1 second"),
        ({"per": "core"}, "'node' or 'gpu'"),
    ]:
        with pytest.raises(RecipeError, match=reason):
            on_ray.start(photos, **arguments)
    with pytest.raises(ServerError, match=f"(?s)on {HEAD} does not start.*'many' is not a size"):
        on_ray.start(photos, nodes=[HEAD], options={"cache": "many"})


def test_by_default_only_servers_on_autoscaled_nodes_become_idle(on_ray):
    from feedline.ray._plan import Plan, live_nodes

    plan = Plan({}, "node", everywhere=True, resource=None, cpus=0, port=0)
    nodes = {node.ip: node for node in live_nodes()}
    assert plan.idle_seconds(nodes[SECOND]) == 60
    assert plan.idle_seconds(nodes[SECOND]._replace(labels=nodes[HEAD].labels)) == math.inf
    plan.choose(SECOND, True)
    assert plan.idle_seconds(nodes[SECOND]) == math.inf


def test_the_supervisor_has_the_methods_of_the_first_release(on_ray):
    from feedline.ray._supervisor import Supervisor

    methods = {name for name, value in vars(Supervisor).items() if inspect.isfunction(value)}
    assert methods == {"__init__", "key", "states", "choose", "stop", "_run", "_reconcile"}


def test_the_ray_train_example_learns(on_ray, tmp_path):
    data = write_learnable_folders(tmp_path / "colours")
    flags = ["--workers", "2", "--epochs", "4", "--batch-size", "8", "--size", "32"]
    output = subprocess.check_output([sys.executable, EXAMPLE, data, *flags], text=True)
    losses = [float(loss) for loss in re.findall(r"epoch \d loss ([\d.]+), 96 samples", output)]
    assert len(losses) == 4, output
    assert losses[-1] < losses[0] / 2
