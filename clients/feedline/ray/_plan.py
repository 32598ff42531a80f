"""Which servers a cluster should have, and how each is started."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline_protocol.errors import RecipeError

_SET_FOR_EACH_SERVER = {"bind": "port=", "keys": "the key it makes", "insecure": "insecure="}


class Node(NamedTuple):
    id: str
    ip: str
    hostname: str
    resources: Mapping[str, float]

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Node":
        """From an entry of `ray.nodes()`."""
        names = (entry[key] for key in ("NodeID", "NodeManagerAddress", "NodeManagerHostname"))
        return cls._make([*names, entry["Resources"]])

    def is_called(self, name: str) -> bool:
        return name in (self.id, self.ip, self.hostname)


@dataclass
class Plan:
    options: dict[str, Any]
    per: str
    everywhere: bool
    resource: str | None
    cpus: int
    port: int
    choices: dict[str, bool] = field(default_factory=dict)
    """Nodes that were added or removed by name. The latest that fits a node counts."""

    def __post_init__(self) -> None:
        if self.per not in ("node", "gpu"):
            raise RecipeError(f"per must be 'node' or 'gpu', but is {self.per!r}.")
        if self.cpus < 0 or not 0 <= self.port < 65536:
            raise RecipeError(
                f"cpus must be 0 or more and port 0 to 65535, but are {self.cpus} and {self.port}."
            )
        for name in self.options.keys() & _SET_FOR_EACH_SERVER:
            raise RecipeError(
                f"On Ray, the option {name!r} cannot be given. Use {_SET_FOR_EACH_SERVER[name]}."
            )
        if self.per == "gpu" and ":" in str(self.options.get("device", "")):
            raise RecipeError("With a server for each GPU, give the device without a number.")

    def choose(self, name: str, is_wanted: bool) -> None:
        self.choices.pop(name, None)
        self.choices[name] = is_wanted

    def count_on(self, node: Node) -> int:
        fits = self.everywhere and node.resources.get(self.resource or "CPU", 0) > 0
        by_name = (
            wanted for name, wanted in reversed(self.choices.items()) if node.is_called(name)
        )
        if not next(by_name, fits):
            return 0
        return int(node.resources.get("GPU", 0)) if self.per == "gpu" else 1

    def flags(self, node: Node, index: int) -> list[str]:
        """For `feedline serve`."""
        share = int(node.resources.get("CPU", 0)) // self.count_on(node)
        host = f"[{node.ip}]" if ":" in node.ip else node.ip
        options = {
            "threads": self.cpus or max(1, share),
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
                flags += [f"--{flag}={each}" for each in values]
        return flags
