"""Ray's real autoscaler, with nodes that its fake provider starts on this machine.

It takes minutes, so `make test` leaves it out. Run it with:

    PYTHONPATH=tests .venv/bin/python tests/clients/transport/isolated_ray_autoscaler.py
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from feedline import Loader
from support.long_epoch import DEADLINE_SECONDS, LongEpoch, long_recipe
from support.namespaces import run_isolated
from support.ray_environment import command, ray_environment
from support.servers import eventually

pytestmark = [
    pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning"),
    pytest.mark.timeout(900),
]

NODE_IDLE_SECONDS = 20
MEMORY = 80 * 2**20
WORKER = {"CPU": 1, "object_store_memory": MEMORY}
COMMAND_KINDS = ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
CONFIG = {
    "cluster_name": "test",
    "provider": {
        # The type "fake_multinode" needs a file of defaults that Ray's wheel lacks.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
        "worker": {
            "resources": WORKER,
            # `ray start` derives this label from RAY_NODE_TYPE_NAME, but fake nodes lack it.
            "labels": {"ray.io/node-group": "worker"},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 3,
        },
    },
    "max_workers": 3,
    "idle_timeout_minutes": NODE_IDLE_SECONDS / 60,
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{kind}_commands": [] for kind in COMMAND_KINDS},
}


@pytest.fixture
def ray(tmp_path):
    with ray_environment():
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
        import ray
        from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

        (tmp_path / "cluster.json").write_text(json.dumps(CONFIG))
        environment = os.environ | {
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        }
        start = [Path(sys.executable).with_name("ray"), "start", "--head", "--num-cpus=0"]
        start += [f"--autoscaling-config={tmp_path}/cluster.json", "--include-dashboard=false"]
        start += [f"--object-store-memory={MEMORY}", "--disable-usage-stats"]
        subprocess.run(start, env=environment, check=True)
        ray.init("auto")
        yield ray
        ray.shutdown()


def eventually_listening(host, port):
    def listen():
        with suppress(OSError):
            return socket.create_server((host, port))

    return eventually(listen, DEADLINE_SECONDS)


def test_nodes_stay_while_their_servers_are_used_and_then_go(ray, photos, tmp_path):
    from ray.autoscaler.sdk import request_resources

    import feedline.ray

    def workers():
        return {n["NodeID"] for n in ray.nodes() if n["Alive"] and "CPU" in n["Resources"]}

    def running():
        """Unlike `addresses`, this leaves idle servers alone."""
        return [state.address for state in servers.states() if state.address]

    def scale_up_to(count):
        request_resources(num_cpus=count)
        eventually(lambda: len(workers()) == count, DEADLINE_SECONDS)

    # On a busy machine, nodes that start together exceed a fixed timeout of Ray's.
    for count in (1, 2, 3):
        scale_up_to(count)
    with feedline.ray.start(photos, options={"device": "cpu"}) as servers:
        request_resources(num_cpus=0)
        nodes, listed = workers(), servers.addresses()
        recipe, key = long_recipe(photos), tmp_path / "key"
        command("key", key)

        # One loader uses every server, and another only the first two.
        with Loader(recipe, servers) as loader:
            LongEpoch(loader).until_served_by(*listed)
        with Loader(recipe, listed[:2], key=key) as loader:
            epoch = LongEpoch(loader)
            epoch.until_served_by(*listed[:2])
            epoch.until(lambda: len(workers()) == 2)
            time.sleep(NODE_IDLE_SECONDS)
            assert workers() < nodes
            assert running() == listed[:2]
            epoch.finish()

        # A stopped server returns at its old address if its node is still there.
        eventually(lambda: running() == listed[:1], DEADLINE_SECONDS)
        assert command("addresses") == ",".join(listed[:2])

        # If its port has been taken, it picks another.
        eventually(lambda: running() == listed[:1], DEADLINE_SECONDS)
        host, port = listed[1].removeprefix("tcp://").split(":")
        with eventually_listening(host, int(port)):
            servers.wait()
        assert len(running()) == 2
        assert listed[1] not in running()

        # Only the node of the last server stays, and the old list of addresses still works.
        eventually(lambda: len(workers()) == 1, DEADLINE_SECONDS)
        with Loader(recipe, listed, key=key) as loader:
            LongEpoch(loader).until_served_by(listed[0])

        # New nodes get servers.
        with Loader(recipe, servers) as loader:
            epoch = LongEpoch(loader)
            epoch.take()
            scale_up_to(2)
            epoch.until(lambda: len(running()) == 2)
            epoch.until_served_by(*running())
            epoch.finish()
        assert not any(state.failures for state in servers.states())
        request_resources(num_cpus=0)
    eventually(lambda: not workers(), DEADLINE_SECONDS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        run_isolated(__file__, Path(home))
