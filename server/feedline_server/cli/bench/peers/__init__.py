"""Other loaders, each written as its own documentation recommends."""

import importlib
import importlib.util
from collections.abc import Iterable

from feedline_server.cli.bench.contestant import Contestant
from feedline_server.cli.bench.lane import BenchError
from feedline_server.cli.bench.work import Work

# Each one's module here, and the package that it needs.
_PEERS = {
    "dali": ("dali", "nvidia.dali"),
    "torch": ("pytorch", "torchvision"),
    "tf.data": ("tf_data", "tensorflow"),
    "mindspore": ("mind_data", "mindspore"),
}


def check_peers(names: Iterable[str]) -> None:
    for name in names:
        if name not in _PEERS:
            raise BenchError(f"--compare takes {', '.join(_PEERS)}, but not {name!r}.")
        if importlib.util.find_spec(package := _PEERS[name][1]) is None:
            raise BenchError(f"--compare {name} needs {package}. Install it, or leave {name} out.")


def make_peer(name: str, work: Work) -> Contestant:
    """Its framework is imported only here, in the contestant's own process."""
    peer: Contestant = importlib.import_module(f"{__name__}.{_PEERS[name][0]}").Peer(work)
    return peer
