"""Which nodes of a cluster should run servers, and with which flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import ray

from feedline_protocol.errors import RecipeError

# The server options that the plan sets itself, and what to use instead.
_RESERVED_OPTIONS = {"bind": "port=", "keys": "the generated key", "insecure": "insecure="}
_DEFAULT_IDLE_SECONDS = 60.0
# Nodes that KubeRay or version 2 of Ray's autoscaler starts have this label.
_AUTOSCALED_LABEL = "ray.io/node-group"

HEAD_NODE_RESOURCE = "node:__internal_head__"


class Node(NamedTuple):
    id: str
    ip: str
    hostname: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]

    def has_name(self, name: str) -> bool:
        return name in (self.id, self.ip, self.hostname)


def live_nodes() -> list[Node]:
    fields = itemgetter(
        "NodeID", "NodeManagerAddress", "NodeManagerHostname", "Resources", "Labels"
    )
    return [Node(*fields(entry)) for entry in ray.nodes() if entry["Alive"]]


@dataclass
class Plan:
    """The arguments of `feedline.ray.start`.

    Do not rename the fields: a supervisor that restarts after an upgrade unpickles its old plan.
    """

    options: dict[str, Any]
    per: str
    everywhere: bool
    """Whether every node that has `resource` runs servers, and not just the chosen nodes."""
    resource: str | None
    cpus: int
    port: int
    choices: dict[str, bool] = field(default_factory=dict)
    """The node names that were added (True) or removed (False). A node's latest entry wins."""
    idle_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.per not in ("node", "gpu"):
            raise RecipeError(f"per must be 'node' or 'gpu', but is {self.per!r}.")
        if self.cpus < 0 or not 0 <= self.port < 65536:
            raise RecipeError(
                f"cpus must be 0 or more and port 0 to 65535, but are {self.cpus} and {self.port}."
            )
        if self.idle_timeout is not None and not self.idle_timeout >= 1:
            raise RecipeError(
                f"idle_timeout must be at least 1 second, but is {self.idle_timeout}. "
                "To keep unused servers running, pass infinity."
            )
        for name in self.options.keys() & _RESERVED_OPTIONS:
            raise RecipeError(
                f"On Ray, the option {name!r} cannot be given. Use {_RESERVED_OPTIONS[name]}."
            )
        if self.per == "gpu" and ":" in str(self.options.get("device", "")):
            raise RecipeError("With per='gpu', device must not have a GPU index, such as ':0'.")

    def choose(self, name: str, is_wanted: bool) -> None:
        self.choices.pop(name, None)
        self.choices[name] = is_wanted

    def server_count(self, node: Node) -> int:
        by_resource = self.everywhere and node.resources.get(self.resource or "CPU", 0) > 0
        by_name = (wanted for name, wanted in reversed(self.choices.items()) if node.has_name(name))
        if not next(by_name, by_resource):
            return 0
        return int(node.resources.get("GPU", 0)) if self.per == "gpu" else 1

    def idle_seconds(self, node: Node) -> float:
        """How long the node's servers keep running without a client."""
        # The head never leaves, and no other node could replace one that was chosen by name.
        if HEAD_NODE_RESOURCE in node.resources or any(map(node.has_name, self.choices)):
            return math.inf
        default = _DEFAULT_IDLE_SECONDS if _AUTOSCALED_LABEL in node.labels else math.inf
        return self.idle_timeout or default

    def flags(self, node: Node, index: int) -> list[str]:
        """The `feedline serve` flags of the node's server with this index."""
        cpus_per_server = int(node.resources.get("CPU", 0)) // self.server_count(node)
        host = f"[{node.ip}]" if ":" in node.ip else node.ip
        options = {
            "threads": self.cpus or max(1, cpus_per_server),
            **self.options,
            "bind": f"tcp://{host}:{self.port + index if self.port else '*'}",
        }
        if self.per == "gpu" and (device := options.get("device", "gpu")) != "cpu":
            options["device"] = f"{device}:{index}"
        flags = []
        for name, value in options.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                values = value if isinstance(value, list | tuple) else [value]
                flags += [f"--{flag}={item}" for item in values]
        return flags
