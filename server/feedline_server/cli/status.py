"""`feedline status`. It exits with 0 only if every server answers and accepts requests."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from feedline._transport.discovery import ConnectionOptions, resolve
from feedline._transport.query import fetch_status
from feedline_protocol.errors import FeedlineError
from feedline_protocol.keys import ClientKey
from feedline_server.cli.common.terminal import format_bytes, pluralize, print_line, print_table
from feedline_server.cli.config import read_settings
from feedline_server.net.auth import Keyring

_REPORT_VERSION = 1


def status(
    server: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="A server to query; repeatable. Default: FEEDLINE_SERVER, or else the address "
            "that `feedline serve` would listen on in this environment.",
        ),
    ] = None,
    key: Annotated[Path | None, typer.Option(help="A client key. Default: FEEDLINE_KEY.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line per update.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep updating until Ctrl-C.")] = False,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=86400, help="Time between updates.")
    ] = 2.0,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Timeout for a reply.")] = 5.0,
) -> None:
    """Show servers' clients, rates, cache use and bad samples. Exit with 1 if a server is down."""
    addresses, client_key = _addresses_and_key(server or None, key, timeout)

    def show() -> list[dict[str, Any]]:
        reports = _query_servers(addresses, client_key, timeout)
        if as_json:
            print(json.dumps({"version": _REPORT_VERSION, "servers": reports}))
        else:
            if watch:
                Console().clear()
            for report in reports:
                _print_report(report)
                print_line()
        sys.stdout.flush()
        return reports

    if not watch:
        raise typer.Exit(0 if all(report["state"] == "serving" for report in show()) else 1)
    with suppress(KeyboardInterrupt):
        while True:
            show()
            time.sleep(interval)


def _addresses_and_key(
    servers: list[str] | None, key: Path | None, timeout: float
) -> tuple[tuple[str, ...], ClientKey | None]:
    target = ConnectionOptions.from_arguments(servers, None, timeout, False, key)
    if target.addresses:
        return target.addresses, target.key
    # A health check runs in the server's environment, so use the server's own settings.
    options = read_settings({}, os.environ).options
    address = re.sub(r"^tcp://(0\.0\.0\.0|\*|lo):", "tcp://127.0.0.1:", options.bind[0])
    address = address.replace("tcp://[::]:", "tcp://[::1]:")
    target = ConnectionOptions.from_arguments(address, None, timeout, False, key)
    if options.keys and key is None:
        return target.addresses, Keyring(Path(options.keys)).own_client_key()
    return target.addresses, target.key


def _query_servers(
    addresses: tuple[str, ...], key: ClientKey | None, timeout: float
) -> list[dict[str, Any]]:
    """Returns a report per server. A DNS name may resolve to several servers."""

    def query(address: str) -> dict[str, Any]:
        try:
            reply = fetch_status(address, key, timeout)
        except FeedlineError as error:
            return {"address": address, "state": "unreachable", "error": str(error)}
        return {"address": address, "state": "draining" if reply["draining"] else "serving"} | reply

    servers, unresolved = list[str](), []
    for address in addresses:
        try:
            servers += resolve(address)
        except FeedlineError as error:
            unresolved.append({"address": address, "state": "unreachable", "error": str(error)})
    with ThreadPoolExecutor(max(1, len(servers))) as pool:
        return [*pool.map(query, dict.fromkeys(servers)), *unresolved]


def _print_report(report: dict[str, Any]) -> None:
    print_line(f"{report['address']}: {report['state']}")
    if "error" in report:
        print_line(report["error"])
        return
    recipes = f"{report['open_recipes']} open"
    if names := report["named_recipes"]:
        recipes += f"; named: {', '.join(names)}"
    served = f"{report['samples_served']:,}, now {report['samples_per_second']:,.0f} per second"
    facts = [
        ("Engine", f"{report['engine']} on {pluralize(report['threads'], 'thread')}"),
        ("Uptime", timedelta(seconds=round(report["uptime_seconds"]))),
        ("Samples", served),
        ("Bad samples", f"{report['bad_samples']:,}"),
        ("Cache", _describe_cache(report["cache"])),
        ("Shared memory", format_bytes(report["shared_memory_bytes"])),
        ("Recipes", recipes),
        ("Clients", len(report["clients"])),
    ]
    print_table(("", ""), facts)
    if processes := report.get("processes"):
        print_line()
        print_table(("GPU", "State", "Process", "Per second", "Restarts"), map(_gpu_row, processes))
        for error in filter(None, (process["error"] for process in processes)):
            print_line(error)
    if report["clients"]:
        print_line()
        headings = ("Client", "Samples", "Per second", "Bad", "Open requests", "Transport")
        print_table(headings, map(_client_row, report["clients"]))


def _describe_cache(cache: dict[str, int]) -> str:
    if not cache["capacity"]:
        return "off"
    hits = cache["hits"] / max(1, cache["hits"] + cache["misses"])
    return f"{format_bytes(cache['used'])} of {format_bytes(cache['capacity'])}, {hits:.0%} hits"


def _gpu_row(process: dict[str, Any]) -> tuple[object, ...]:
    rate = f"{process['samples_per_second']:,.0f}"
    return process["gpu"], process["state"], process["pid"] or "", rate, process["restarts"]


def _client_row(client: dict[str, Any]) -> tuple[str, ...]:
    return (
        client["name"],
        f"{client['samples_served']:,}",
        f"{client['samples_per_second']:,.0f}",
        f"{client['bad_samples']:,}",
        str(client["open_requests"]),
        client["transport"],
    )
