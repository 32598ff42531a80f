"""Feedline beside its peers, at one setting or several."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from feedline import Recipe
from feedline_server.cli.bench.contest import Contest
from feedline_server.cli.bench.contestant import Contestant
from feedline_server.cli.bench.lane import Lane
from feedline_server.cli.bench.results import Result, Setting, result_of
from feedline_server.cli.bench.rounds import Length
from feedline_server.cli.bench.served import Served, ServerChoice
from feedline_server.cli.bench.work import Work, restate

Peers = Mapping[str, Callable[[Work], Contestant]]


def compare(
    recipe: Recipe,
    peers: Peers,
    settings: Sequence[Setting],
    server: ServerChoice,
    rounds: int,
    length: Length,
) -> list[Result]:
    """For each setting, Feedline's result and then each peer's."""
    # Settings take turns with each other, unless that would keep a framework running for each.
    heats = [[setting] for setting in settings] if peers else [list(settings)]
    results = []
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as scratch:
        work = restate(recipe, Path(scratch)) if peers else None
        for heat in heats:
            with Contest(rounds, length) as contest:
                entered = [_enter(contest, recipe, peers, work, each, server) for each in heat]
                contest.run()
            for setting, (ours, *theirs) in zip(heat, entered, strict=True):
                results.append(result_of(ours, setting))
                results += [result_of(lane, setting, ours) for lane in theirs]
    return results


def _enter(
    contest: Contest,
    recipe: Recipe,
    peers: Peers,
    work: Work | None,
    setting: Setting,
    server: ServerChoice,
) -> list[Lane]:
    if setting.threads is not None:
        server = replace(server, options={**server.options, "threads": setting.threads})
    if (load := setting.hw_decoder_load) is not None:
        server = replace(server, options={**server.options, "hw_decoder_load": load})
    recipe = recipe.replace(batch_size=setting.batch_size)
    ours = contest.enter("feedline", partial(Served, recipe, server, setting.clients))
    if work is None:
        return [ours]
    work = replace(work, batch_size=setting.batch_size).beside(ours.facts)
    return [ours, *(contest.enter(name, partial(make, work)) for name, make in peers.items())]
