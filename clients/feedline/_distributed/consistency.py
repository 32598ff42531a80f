"""Checking that the ranks of a job run one recipe on one data set, at the same position.

If the ranks shuffle differently, their shards overlap and about a third of the samples are never
seen. The ranks exchange reports through the framework's store. A collective operation is not
used, because it would hang if only one rank read a batch.
"""

import os
import threading
import time
from collections import Counter
from contextlib import suppress

import msgspec

from feedline._checkpoint.digests import digest
from feedline._checkpoint.passes import Pass
from feedline._checkpoint.state import RunIdentity
from feedline._distributed.positions import PassLog, PassReport, position_difference
from feedline._distributed.stores import Store
from feedline._warnings import warn
from feedline_protocol.errors import StateError
from feedline_protocol.recipe import Recipe

INITIAL_WAIT_SECONDS = 5.0
POLL_INTERVAL_SECONDS = 1.0
EAGER_POLL_STEPS = 8
"""A pass polls at every step until 8 past the slack, and then once per interval."""

_loaders_started: Counter[str] = Counter()
_recipe_digests: set[str] = set()


class _RankConfig(msgspec.Struct):
    identity: RunIdentity
    batching: str
    recipe: str
    recipes_made: set[str]
    """The digests of all recipes that the rank has created a loader for."""


def register_recipe(recipe: Recipe) -> str:
    """Record that this process has a loader for the recipe, and return the recipe's digest."""
    _recipe_digests.add(found := digest(recipe))
    return found


class ConsistencyCheck:
    """One rank's side of the check.

    Rank 0 compares its configuration with every other rank's, and each other rank compares its own
    with rank 0's. Each rank also compares its position with the next rank's, and publishes any
    difference so that all ranks report it.

    Positions are inexact if the framework reads ahead or the store is slow. A correct job can then
    appear to disagree, so the check warns instead of raising.
    """

    def __init__(
        self,
        rank: int,
        store: Store,
        recipe: Recipe,
        identity: RunIdentity,
        order_varies: bool,
        read_ahead_steps: int,
    ) -> None:
        self._store, members = store, store.members
        self._rank, self._neighbour = rank, (rank + 1) % len(members)
        self._missing = [0] if rank else list(range(1, len(members)))
        slack_steps = read_ahead_steps + store.slack_steps
        self._log, self._is_exact = PassLog(order_varies, slack_steps), not slack_steps
        self._eager_steps = EAGER_POLL_STEPS + slack_steps
        self._pid = os.getpid()
        self._polling = threading.Lock()
        self._next_poll = 0.0
        self._has_waited = self._has_position_differed = self._is_over = False
        self._failure: str | None = None
        batching = f"batch_size={recipe.batch_size}, last_batch={recipe.last_batch!r}"
        self._config = _RankConfig(identity, batching, register_recipe(recipe), _recipe_digests)
        # torchrun keeps its store when it restarts a job, so each attempt needs its own keys.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        job = f"feedline/{attempt}/{members[0]}-{members[-1]}"
        self._config_key = _number_loader(f"{job}/config")
        # The key leaves out the recipe itself, because the data's folder may differ between ranks.
        self._position_key = _number_loader(f"{job}/{digest([identity, batching])}")
        try:
            store.set(f"{self._config_key}/{rank}", msgspec.json.encode(self._config))
        except store.errors:
            self._is_over = True

    def poll(self, current: Pass, is_followed: bool) -> None:
        """Report the pass's progress if that is due, and raise or warn if a rank disagrees."""
        is_due = current.delivered < self._eager_steps or time.monotonic() > self._next_poll
        if is_followed and (is_due or current.is_finished) and not self._is_over:
            try:
                with self._polling:
                    self._exchange_reports(current)
            except self._store.errors:
                # The store is gone, so there is no job left to protect.
                self._is_over = True
            self._next_poll = time.monotonic() + POLL_INTERVAL_SECONDS
        if self._failure is not None:
            raise StateError(self._failure)

    def report_end(self, ended: Pass) -> None:
        """Publish that a pass was left early, so that other ranks do not compare positions with it.

        The script may only have inspected a few batches, which is no disagreement.
        """
        is_active = not self._is_over and os.getpid() == self._pid
        if is_active and self._log.is_newest(ended) and not ended.is_finished:
            with suppress(*self._store.errors):
                self._publish(ended)

    def report_last_step(self, finished: Pass) -> None:
        """Publish that a pass is finished, since the framework may not ask it for another batch.

        By this rank's next pass, a rank that reads ahead may have stopped polling.
        """
        if not (self._is_exact or self._is_over):
            with suppress(*self._store.errors), self._polling:
                self._publish(finished)

    def _publish(self, current: Pass) -> PassReport:
        mine = self._log.report(current)
        self._store.set(f"{self._position_key}/{self._rank}", msgspec.json.encode(mine))
        return mine

    def _exchange_reports(self, current: Pass) -> None:
        mine = self._publish(current)
        # Wait for the other ranks' reports only once, and not before the first batch, so that a
        # rank that inspects one batch alone is not delayed.
        deadline = 0.0
        if current.delivered and not self._has_waited:
            self._has_waited, deadline = True, time.monotonic() + INITIAL_WAIT_SECONDS
        while self._compare_configs() and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._failure is None and not self._has_position_differed:
            self._compare_positions(mine)

    def _compare_configs(self) -> bool:
        """Compare with the ranks that have reported. Return whether any rank is still missing."""
        missing = self._missing
        while missing and (content := self._store.get(f"{self._config_key}/{missing[-1]}")):
            self._compare_config(missing.pop(), content)
        return bool(missing)

    def _compare_config(self, rank: int, content: bytes) -> None:
        mine, theirs = self._config, msgspec.json.decode(content, type=_RankConfig)
        # If either rank also has a loader for the other's recipe, the ranks only started their
        # loaders in different orders, and these two loaders are not meant to match.
        if mine.recipe != theirs.recipe and (
            mine.recipe in theirs.recipes_made or theirs.recipe in mine.recipes_made
        ):
            return
        here, there = f"on rank {self._rank}", f"on rank {rank}"
        differences = mine.identity.differences(theirs.identity, here, there)
        if mine.batching != theirs.batching:
            differences.append(f"{theirs.batching} {there} and {mine.batching} {here}")
        if differences:
            self._missing.clear()  # One report is enough, however many ranks differ.
            self._raise_or_warn(
                f"Ranks {rank} and {self._rank} disagree: {'; '.join(differences)}. Samples would "
                "be missed and repeated. Give every rank the same recipe, seed and data: each "
                "gets its own samples and crops anyway. For a loader that only one rank uses, "
                "pass rank=0, world_size=1."
            )

    def _compare_positions(self, mine: PassReport) -> None:
        failure_key = f"{self._position_key}/failure"
        failure = self._store.get(failure_key)
        if not failure and (content := self._store.get(f"{self._position_key}/{self._neighbour}")):
            theirs = msgspec.json.decode(content, type=PassReport)
            if difference := position_difference(mine, theirs, self._rank, self._neighbour):
                self._store.set(failure_key, failure := difference.encode())
        if failure:
            self._has_position_differed = True
            self._raise_or_warn(
                f"The ranks disagree: {failure.decode()}. Samples would be missed and repeated. "
                "Each iterator starts a new epoch, so next(iter(loader)) on one rank causes "
                "this: use loader.peek() instead. Also call set_epoch() and load_state_dict() "
                "alike on all ranks."
            )

    def _raise_or_warn(self, message: str) -> None:
        if self._is_exact:
            self._failure = message  # `poll` raises it, at this step and at every later one.
        else:
            warn(
                f"{message} The job continues, because batches that were prefetched or inspected "
                "but not trained on can also cause this warning."
            )


def _number_loader(key: str) -> str:
    """Append a count of the loaders started under `key`, so all ranks' nth loaders share a key."""
    _loaders_started[key] += 1
    return f"{key}/{_loaders_started[key]}"
