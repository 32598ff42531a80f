import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from support.shared import REPOSITORY

ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(REPOSITORY / "examples")}

PROCESS = """
import json, sys
import jax, numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from feedline import presets
from feedline.jax import Loader

address, rank, photos, server = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("processes", "local"))
recipe = presets.imagenet_train(photos, batch_size=4, size=16)
found = {}
for name, axes in {"all": ("processes", "local"), "local": "local"}.items():
    sharding = NamedSharding(mesh, PartitionSpec(axes))
    with Loader(recipe, server, sharding=sharding, output="ids") as loader:
        found[name] = [process_allgather(ids, tiled=True).tolist() for ids in loader]
print(json.dumps(found))
"""


def test_one_process_with_four_devices():
    checks = Path(__file__).with_name("jax_checks.py")
    environment = os.environ | ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    subprocess.run(command, env=environment, cwd=REPOSITORY, check=True)


def test_two_processes_make_global_arrays_with_each_sample_once(photos, server):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    environment = os.environ | ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROCESS, address, str(rank), photos, server],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        first, second = (json.loads(each.communicate()[0].splitlines()[-1]) for each in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second
    # If only the local axis splits the batch, both processes must load the same rows.
    for name, rows in {"all": 8, "local": 4}.items():
        assert {len(batch) for batch in first[name]} == {rows}
        assert sorted(id for batch in first[name] for id in batch) == list(range(24))
