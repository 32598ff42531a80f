"""`feedline ray`: manage servers on a running Ray cluster. The servers outlive the command.

Scripts read addresses from stdout, so the warnings that Ray prints there are sent to stderr.
"""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feedline_protocol.errors import AccessError, ServerError, ServerUnavailableError
from feedline_server.cli.common.inputs import split_assignments
from feedline_server.cli.common.terminal import REPORT_VERSION, AsJson
from feedline_server.net.auth import write_key

if TYPE_CHECKING:
    from feedline.ray import Servers

ray = typer.Typer(
    help="Run servers on the Ray cluster at RAY_ADDRESS, or else on this machine's cluster.",
    no_args_is_help=True,
)

Name = Annotated[str, typer.Option(help="The name of this group of servers.")]
Nodes = Annotated[list[str], typer.Argument(help="IP addresses, host names or Ray node ids.")]


class Per(str, Enum):
    node = "node"
    gpu = "gpu"


@ray.command()
def start(
    root: Annotated[list[str], typer.Option(help="A folder or URL to serve; repeatable.")],
    per: Annotated[Per, typer.Option(help="Start a server per node or per GPU.")] = Per.node,
    node: Annotated[
        list[str] | None, typer.Option(help="A node to use; repeatable. Default: all with CPUs.")
    ] = None,
    resource: Annotated[
        str | None, typer.Option(help="Use only nodes that have this Ray resource.")
    ] = None,
    cpus: Annotated[int, typer.Option(help="CPUs that each server reserves.")] = 0,
    port: Annotated[int, typer.Option(help="The first port on each node; 0 picks free ports.")] = 0,
    insecure: Annotated[bool, typer.Option("--insecure", help="Serve without keys.")] = False,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An option of `feedline serve`; repeatable."),
    ] = None,
    name: Name = "feedline",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Startup timeout.")] = 300.0,
    idle_timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Stop a server that has had no client for this long, so that its node can be "
            "removed; inf for never. Default: 60 on autoscaled nodes.",
        ),
    ] = None,
) -> None:
    """Start servers, and print their addresses once they are ready."""
    options = dict(split_assignments("--option", "cache=8GB", option))

    import feedline.ray

    with redirect_stdout(sys.stderr):
        servers = feedline.ray.start(
            root,
            per="gpu" if per is Per.gpu else "node",
            nodes=node or None,
            resource=resource,
            cpus=cpus,
            port=port,
            insecure=insecure,
            options=options,
            name=name,
            detached=True,
            timeout=timeout,
            idle_timeout=idle_timeout,
        )
        ready = servers.addresses()
    print(",".join(ready))


@ray.command()
def addresses(name: Name = "feedline", as_json: AsJson = False) -> None:
    """Print running servers' addresses for FEEDLINE_SERVER. --json adds nodes and failures."""
    with redirect_stdout(sys.stderr):
        servers = _find_servers(name)
        states = servers.states()
        # A loader keeps the printed list for good, so the list must include the idle servers.
        if not as_json and (idle := [state.node_id for state in states if state.idle]):
            print("Starting the idle servers.")
            try:
                servers.wait(*idle)
            except (ServerError, ServerUnavailableError) as error:
                print(f"Some servers are left out. {error}")
        report = {"version": REPORT_VERSION, "servers": list(map(asdict, states))}
        output = json.dumps(report) if as_json else ",".join(servers.addresses())
    print(output)


@ray.command()
def key(
    file: Annotated[Path, typer.Argument(help="The file to create.")], name: Name = "feedline"
) -> None:
    """Write a key file for clients outside Ray. Set their FEEDLINE_KEY to its path."""
    if (client_key := _find_servers(name).key) is None:
        raise AccessError(f"The servers named {name!r} were started --insecure, and need no key.")
    try:
        write_key(file, client_key)
    except OSError as error:
        raise AccessError(f"Cannot write {file}: {error.strerror}. Name another file.") from None


@ray.command()
def add(nodes: Nodes, name: Name = "feedline") -> None:
    """Start servers on more nodes, and print all addresses once the servers are ready."""
    with redirect_stdout(sys.stderr):
        servers = _find_servers(name)
        for node in nodes:
            servers.add(node)
        servers.wait(*nodes)
    addresses(name)


@ray.command()
def remove(nodes: Nodes, name: Name = "feedline") -> None:
    """Drain and stop the servers on the given nodes."""
    servers = _find_servers(name)
    for node in nodes:
        servers.remove(node)


@ray.command()
def stop(name: Name = "feedline") -> None:
    """Drain and stop all the servers. Ray itself keeps running."""
    _find_servers(name).stop()


def _find_servers(name: str) -> "Servers":
    import feedline.ray

    return feedline.ray.find(name)
