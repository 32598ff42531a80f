"""Starting a group of servers on Ray, and the handle that loaders take as `server=`."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
import zmq
from ray.exceptions import RayError

from feedline.ray._plan import HEAD_NODE_RESOURCE, Plan, live_nodes
from feedline.ray._supervisor import ServerState, Supervisor
from feedline_protocol.errors import RecipeError, ServerError, ServerUnavailableError
from feedline_protocol.keys import AllowedClient, ClientKey, ServerKey, encode_key

# All jobs share this namespace, so that a job can find the servers of another job.
_NAMESPACE = "feedline"
# The supervisor runs on the head node, the only node that lives as long as the cluster.
_ON_HEAD_NODE = {HEAD_NODE_RESOURCE: 0.001}
_CALL_TIMEOUT_SECONDS = 60.0

# Keeps supervisors alive: Ray ends an actor that has no handle, and `Servers` holds only a name.
_actor_handles: dict[str, Any] = {}


@dataclass(frozen=True)
class Servers:
    """A group of servers on Ray, as returned by `start` and `find`.

    Pass it as a loader's `server` in any task or actor of the cluster. It carries the client key,
    and the loader tracks servers as they join and leave. Leaving a `with` block stops the servers.
    """

    name: str
    key: ClientKey | None = field(repr=False)

    def addresses(self) -> list[str]:
        """The addresses of the servers that are up now. Idle servers are started again."""
        return [state.address for state in _call(self.name, "states") if state.address]

    def states(self) -> list[ServerState]:
        """The state of every server in the group, whether it is up or not."""
        # A supervisor from release 0.1.0 refuses the argument, and has no idle servers to wake.
        with suppress(ServerUnavailableError):
            return list(_call(self.name, "states", False))
        return list(_call(self.name, "states"))

    def add(self, node: str) -> None:
        """Start serving on the node with this IP address, host name or Ray id.

        Returns before the node's servers are up. Call `wait` to wait for them.
        """
        _call(self.name, "choose", _validate_node(node), True)

    def remove(self, node: str) -> None:
        """Stop serving on this node. Its servers first answer their open requests."""
        _call(self.name, "choose", _validate_node(node), False)

    def wait(self, *nodes: str, timeout: float = 300.0) -> None:
        """Wait until the servers on these nodes (default: all) are up. Raises if a start fails.

        Idle servers are started again.
        """
        ids = {node.id for name in nodes for node in live_nodes() if node.has_name(name)}
        deadline = time.monotonic() + timeout
        while True:
            states = [
                each for each in _call(self.name, "states") if each.node_id in ids or not nodes
            ]
            if not (down := [state for state in states if not state.address]):
                return
            if failed := next((state for state in down if state.failed_to_start), None):
                raise ServerError(f"The server on {failed.node_ip} does not start. {failed.error}")
            if time.monotonic() > deadline:
                raise ServerUnavailableError(
                    f"After {timeout:g} seconds, no server is up on {down[0].node_ip}. Check that "
                    "the node has as many free CPUs as cpus= reserves, or raise the timeout."
                )
            time.sleep(0.2)

    def stop(self) -> None:
        """Stop all the servers, once they have answered their open requests, and end the group."""
        supervisor = _find_supervisor(self.name)
        try:
            _call(self.name, "stop")
        finally:
            ray.kill(supervisor)
            _actor_handles.pop(self.name, None)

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
    idle_timeout: float | None = None,
) -> Servers:
    """Start servers on a running Ray cluster, and return once they are ready.

    Args:
        root: The folders or URLs that the servers may read, at the same path on every node.
        per: Start one server per node, or one per GPU.
        nodes: IP addresses, host names or Ray ids. By default every node that has CPUs, including
            nodes that join later.
        resource: Instead of `nodes`, use every node that has this Ray resource.
        cpus: How many CPUs each server reserves, and its thread count. With 0, a node's servers
            reserve no CPUs and divide the node's CPUs among their threads.
        port: The port of a node's first server. With 0, each server picks a free port.
        insecure: Use no keys, so that anyone who can reach a node can read the data.
        options: Other server settings, named like the flags of `feedline serve`.
        name: The name of the group, for `find`.
        detached: Whether the servers outlive this Ray job.
        timeout: How many seconds to wait for the servers.
        idle_timeout: After how many seconds without a client a server stops, so that Ray's
            autoscaler can remove its node. By default 60 on nodes that the autoscaler has
            started, and never on other nodes. One server always keeps running.
    """
    roots = [os.fspath(path) for path in ([root] if isinstance(root, str | os.PathLike) else root)]
    settings = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    settings["root"] = [path if "://" in path else os.path.abspath(path) for path in roots]
    if nodes is not None and resource is not None:
        raise RecipeError("Choose the nodes either by name or by resource, not both.")
    plan = Plan(settings, per, nodes is None, resource, cpus, port, idle_timeout=idle_timeout)
    _join_cluster()
    for node in [nodes] if isinstance(nodes, str) else nodes or ():
        plan.choose(_validate_node(node), True)
    if not any(map(plan.server_count, live_nodes())):
        needs = " and ".join([resource or "CPU", *["GPU"] * (per == "gpu")])
        raise RecipeError(f"No chosen Ray node has the resource {needs}. See `ray status`.")
    key, key_files = (None, {}) if insecure else _generate_keys()
    actor = ray.remote(Supervisor).options(
        name=name,
        namespace=_NAMESPACE,
        lifetime="detached" if detached else None,
        num_cpus=0,
        resources=_ON_HEAD_NODE,
        max_restarts=-1,
    )
    try:
        _actor_handles[name] = actor.remote(plan, key, key_files)
    except ValueError as error:
        raise ServerError(
            f"Cannot start servers named {name!r}. If that name is in use, find or stop "
            f"its servers, or choose another name. Ray says: {error}"
        ) from None
    servers = Servers(name, key)
    try:
        servers.wait(timeout=timeout)
    except BaseException:
        servers.stop()
        raise
    return servers


def find(name: str = "feedline") -> Servers:
    """Return the group of servers that this or another job started under this name."""
    _join_cluster()
    return Servers(name, _call(name, "key"))


def _join_cluster() -> None:
    """Join a running Ray cluster, unless this process already has. Never starts a cluster."""
    if not ray.is_initialized():
        try:
            ray.init(address="auto", log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise ServerUnavailableError(
                f"Cannot join a Ray cluster. Start one, or name it in RAY_ADDRESS. {error}"
            ) from None


def _find_supervisor(name: str) -> Any:
    # Without this check, `get_actor` would start a new cluster on this machine.
    if not ray.is_initialized():
        raise ServerUnavailableError("This process is not connected to Ray. Call ray.init() first.")
    try:
        return ray.get_actor(name, _NAMESPACE)
    except ValueError:
        raise ServerUnavailableError(
            f"This Ray cluster has no servers named {name!r}. Run `feedline ray start`."
        ) from None


def _call(name: str, method: str, *args: Any) -> Any:
    supervisor = _find_supervisor(name)
    try:
        return ray.get(getattr(supervisor, method).remote(*args), timeout=_CALL_TIMEOUT_SECONDS)
    except RayError as error:
        raise ServerUnavailableError(
            f"The Ray actor {name!r} does not answer. The head node needs Feedline too. {error}"
        ) from None


def _validate_node(name: str) -> str:
    nodes = live_nodes()
    if not any(node.has_name(name) for node in nodes):
        addresses = ", ".join(sorted({node.ip for node in nodes}))
        raise RecipeError(f"The Ray cluster has no node {name!r}. It has: {addresses}.")
    return name


def _generate_keys() -> tuple[ClientKey, dict[str, bytes]]:
    """Return the clients' key, and the files of the servers' --keys folder."""
    server_public, server_secret = (half.decode() for half in zmq.curve_keypair())
    public, secret = (half.decode() for half in zmq.curve_keypair())
    files = {
        "server.key": encode_key(ServerKey(public=server_public, secret=server_secret)),
        "client.pub": encode_key(AllowedClient(public=public)),
    }
    return ClientKey(public=public, secret=secret, server_public=server_public), files
