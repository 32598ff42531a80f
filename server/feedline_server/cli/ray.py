"""`feedline ray`: servers on a running Ray cluster, which outlive the command."""

import json
import os
import sys
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from feedline_protocol.errors import AccessError, RecipeError
from feedline_protocol.keys import encode_key

if TYPE_CHECKING:
    from feedline.ray import Servers

_REPORT_VERSION = 1

ray = typer.Typer(
    help="Run servers on a Ray cluster: the one in RAY_ADDRESS, or else this machine's.",
    no_args_is_help=True,
)

Name = Annotated[str, typer.Option(help="The name of this group of servers.")]
Nodes = Annotated[list[str], typer.Argument(help="IP addresses, host names or Ray ids.")]


class Per(str, Enum):
    node = "node"
    gpu = "gpu"


@ray.command()
def start(
    root: Annotated[list[str], typer.Option(help="What recipes may read; repeatable.")],
    per: Annotated[Per, typer.Option(help="A server on each node, or for each GPU.")] = Per.node,
    node: Annotated[
        list[str] | None, typer.Option(help="Repeatable. By default all that have CPUs.")
    ] = None,
    resource: Annotated[str | None, typer.Option(help="Only nodes with this resource.")] = None,
    cpus: Annotated[int, typer.Option(help="CPUs that each server reserves.")] = 0,
    port: Annotated[int, typer.Option(help="A node's first port; 0 is any.")] = 0,
    insecure: Annotated[bool, typer.Option("--insecure", help="Use no keys.")] = False,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An option of `feedline serve`; repeatable."),
    ] = None,
    name: Name = "feedline",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="To wait for them.")] = 300.0,
) -> None:
    """Start servers, and print their addresses once they serve."""
    for text in option or []:
        if "=" not in text:
            raise RecipeError(f"Write --option as NAME=VALUE, such as cache=8GB, not {text!r}.")

    import feedline.ray

    with _ray_on_stderr():
        servers = feedline.ray.start(
            root,
            per="gpu" if per is Per.gpu else "node",
            nodes=node or None,
            resource=resource,
            cpus=cpus,
            port=port,
            insecure=insecure,
            options=dict(text.split("=", 1) for text in option or []),
            name=name,
            detached=True,
            timeout=timeout,
        )
        listed = servers.addresses()
    print(",".join(listed))


@ray.command()
def addresses(
    name: Name = "feedline",
    as_json: Annotated[bool, typer.Option("--json", help="Also nodes and failures.")] = False,
) -> None:
    """Print the addresses of the servers that are up, as FEEDLINE_SERVER takes them."""
    with _ray_on_stderr():
        states = _found(name).states()
    if as_json:
        print(json.dumps({"version": _REPORT_VERSION, "servers": list(map(asdict, states))}))
    else:
        print(",".join(each.address for each in states if each.address))


@ray.command()
def key(file: Annotated[Path, typer.Argument(help="A new file.")], name: Name = "feedline") -> None:
    """Write the key for a client outside Ray, to be named in FEEDLINE_KEY."""
    if (found := _found(name).key) is None:
        raise AccessError(f"The servers named {name!r} were started --insecure, and need no key.")
    try:
        with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            output.write(encode_key(found))
    except OSError as error:
        raise AccessError(f"Cannot write {file}: {error.strerror}. Name another file.") from None


@ray.command()
def add(nodes: Nodes, name: Name = "feedline") -> None:
    """Serve on more nodes, and print all addresses once they do."""
    with _ray_on_stderr():
        servers = _found(name)
        for node in nodes:
            servers.add(node)
        servers.wait(*nodes)
    addresses(name)


@ray.command()
def remove(nodes: Nodes, name: Name = "feedline") -> None:
    """Drain and stop the servers on some nodes."""
    servers = _found(name)
    for node in nodes:
        servers.remove(node)


@ray.command()
def stop(name: Name = "feedline") -> None:
    """Drain and stop all the servers. Ray itself keeps running."""
    _found(name).stop()


def _ray_on_stderr() -> AbstractContextManager[object]:
    """Ray prints the cluster's troubles to stdout, where scripts expect addresses."""
    return redirect_stdout(sys.stderr)


def _found(name: str) -> "Servers":
    import feedline.ray

    return feedline.ray.find(name)
