"""Starting a group of servers on Ray, and the handle that loaders take as `server=`."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
import zmq
from ray.exceptions import RayError

from feedline.ray._plan import Plan
from feedline.ray._supervisor import ServerState, Supervisor, live_nodes
from feedline_protocol.errors import RecipeError, ServerError, ServerUnavailableError
from feedline_protocol.keys import AllowedClient, ClientKey, ServerKey, encode_key

# The same for every job, so that one can find another's servers.
_NAMESPACE = "feedline"
# The one node that a cluster does not outlive.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_SECONDS_TO_ANSWER = 60.0

# Ray ends an actor when its last handle is dropped, and a `Servers` holds only the name.
_owned: dict[str, Any] = {}


@dataclass(frozen=True)
class Servers:
    """Pass it as a loader's `server`, in any task or actor of the cluster."""

    name: str
    key: ClientKey | None = field(repr=False)

    def addresses(self) -> list[str]:
        """Of the servers that are up now."""
        return [each.address for each in self.states() if each.address]

    def states(self) -> list[ServerState]:
        return list(_call(self.name, "states"))

    def add(self, node: str) -> None:
        """Start serving on the node with this IP address, host name or Ray id. See `wait`."""
        _call(self.name, "choose", _known(node), True)

    def remove(self, node: str) -> None:
        """Its servers answer what they have been asked, and stop."""
        _call(self.name, "choose", _known(node), False)

    def wait(self, *nodes: str, timeout: float = 300.0) -> None:
        """Until the servers on these nodes, or else all, are up. A failed start is an error."""
        ids = {node.id for name in nodes for node in live_nodes() if node.is_called(name)}
        deadline = time.monotonic() + timeout
        while late := [
            each
            for each in self.states()
            if not each.address and (each.node_id in ids or not nodes)
        ]:
            if failed := next((each for each in late if each.failed_to_start), None):
                raise ServerError(f"The server on {failed.node_ip} does not start. {failed.error}")
            if time.monotonic() > deadline:
                raise ServerUnavailableError(
                    f"After {timeout:g} seconds, no server is up on {late[0].node_ip}. Check that "
                    "the node has the CPUs free that were asked for, or raise the timeout."
                )
            time.sleep(0.2)

    def stop(self) -> None:
        supervisor = _supervisor(self.name)
        try:
            _call(self.name, "stop")
        finally:
            ray.kill(supervisor)
            _owned.pop(self.name, None)

    def __enter__(self) -> "Servers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def start(
    root: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    per: Literal["node", "gpu"] = "node",
    nodes: Sequence[str] | None = None,
    resource: str | None = None,
    cpus: int = 0,
    port: int = 0,
    insecure: bool = False,
    options: Mapping[str, Any] | None = None,
    name: str = "feedline",
    detached: bool = False,
    timeout: float = 300.0,
) -> Servers:
    """Put servers on a running Ray cluster, and return once they serve.

    Args:
        root: What the servers may read. It must be at this path on every chosen node.
        per: One server on each node, or one for each of a node's GPUs.
        nodes: IP addresses, host names or Ray ids. By default all with CPUs, also later ones.
        resource: In place of `nodes`, all that have this Ray resource.
        cpus: The CPUs that each server reserves, and its threads. With 0 it shares the node's.
        port: A node's first port. With 0, any that is free.
        insecure: Use no keys, so that anyone who can reach a node can read the data.
        options: Other settings, named as `feedline serve`'s flags are.
        name: What `find` knows them by.
        detached: Whether they outlive this Ray job.
    """
    listed = [root] if isinstance(root, str | os.PathLike) else root
    roots = [os.fspath(each) for each in listed]
    settings = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    settings["root"] = [each if "://" in each else os.path.abspath(each) for each in roots]
    if nodes is not None and resource is not None:
        raise RecipeError("Choose the nodes either by name or by resource, not both.")
    plan = Plan(settings, per, nodes is None, resource, cpus, port)
    connect()
    for node in [nodes] if isinstance(nodes, str) else nodes or ():
        plan.choose(_known(node), True)
    if not any(map(plan.count_on, live_nodes())):
        needs = " and ".join([resource or "CPU", *["GPU"] * (per == "gpu")])
        raise RecipeError(f"No chosen Ray node has the resource {needs}. See `ray status`.")
    key, key_files = (None, {}) if insecure else _new_keys()
    actor = ray.remote(Supervisor).options(
        name=name,
        namespace=_NAMESPACE,
        lifetime="detached" if detached else None,
        num_cpus=0,
        resources=_ON_THE_HEAD,
        max_restarts=-1,
    )
    try:
        _owned[name] = actor.remote(plan, key, key_files)
    except ValueError as error:
        raise ServerError(
            f"Cannot start servers named {name!r}. If there are some already, find or stop "
            f"them, or choose another name. Ray says: {error}"
        ) from None
    servers = Servers(name, key)
    try:
        servers.wait(timeout=timeout)
    except BaseException:
        servers.stop()
        raise
    return servers


def find(name: str = "feedline") -> Servers:
    """The servers that this or another job has started."""
    connect()
    return Servers(name, _call(name, "key"))


def connect(address: str = "auto") -> None:
    """Join a running cluster, unless this process is in one. It never starts one."""
    if not ray.is_initialized():
        try:
            ray.init(address=address, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise ServerUnavailableError(
                f"Cannot join a Ray cluster. Start one, or name it in RAY_ADDRESS. {error}"
            ) from None


def _supervisor(name: str) -> Any:
    # Or Ray would start a new cluster on this machine.
    if not ray.is_initialized():
        raise ServerUnavailableError("This process is in no Ray cluster. Call ray.init() first.")
    try:
        return ray.get_actor(name, _NAMESPACE)
    except ValueError:
        raise ServerUnavailableError(
            f"This Ray cluster has no servers named {name!r}. `feedline ray start` starts some."
        ) from None


def _call(name: str, method: str, *arguments: Any) -> Any:
    supervisor = _supervisor(name)
    try:
        return ray.get(getattr(supervisor, method).remote(*arguments), timeout=_SECONDS_TO_ANSWER)
    except RayError as error:
        raise ServerUnavailableError(
            f"The Ray actor {name!r} does not answer. The head node needs Feedline too. {error}"
        ) from None


def _known(name: str) -> str:
    nodes = live_nodes()
    if not any(node.is_called(name) for node in nodes):
        addresses = ", ".join(sorted({node.ip for node in nodes}))
        raise RecipeError(f"The Ray cluster has no node {name!r}. It has: {addresses}.")
    return name


def _new_keys() -> tuple[ClientKey, dict[str, bytes]]:
    """The clients' key, and the files of the servers' --keys folder."""
    server_public, server_secret = (half.decode() for half in zmq.curve_keypair())
    public, secret = (half.decode() for half in zmq.curve_keypair())
    files = {
        "server.key": encode_key(ServerKey(public=server_public, secret=server_secret)),
        "client.pub": encode_key(AllowedClient(public=public)),
    }
    return ClientKey(public=public, secret=secret, server_public=server_public), files
