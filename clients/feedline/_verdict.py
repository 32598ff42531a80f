"""One line on what holds a loader back, and the setting to change."""

from collections.abc import Mapping

# A trainer that waits less than this share of its time has nothing to gain.
_WAITING_WORTH_MENDING = 0.1

_ADVICE = {
    "storage": "reading the data. Copy it to a local disk, or make shards with `feedline pack`",
    "decode": "decoding. Give the server --cache, more --threads or a GPU, or add a server",
    "transform": "the recipe's ops. Give the server more --threads or a GPU, or add a server",
    "engine": "DALI's decoding and ops. Add a GPU with --device gpu:0,1, or add a server",
    "network": "the network. Run a server on this host, or raise prefetch= if the link is long",
    "client": "work in this process. Move collate_fn's or transform's work into the recipe",
}


def verdict(seconds: Mapping[str, float]) -> tuple[str | None, str]:
    """The bottleneck's name, and a sentence on it."""
    spent = {stage: seconds.get(stage, 0.0) for stage in (*_ADVICE, "waiting", "trainer")}
    blocked = spent["waiting"] + spent["client"]
    if not blocked + spent["trainer"]:
        return None, "No batch has been delivered yet."
    share = blocked / (blocked + spent["trainer"])
    if share < _WAITING_WORTH_MENDING:
        return "trainer", f"The trainer sets the pace: it waits {share:.0%} of its time for data."
    stage = "client"
    if spent["waiting"] > spent["client"]:
        stage = max(("storage", "engine", "network"), key=spent.__getitem__)
    # The engine's time includes its queue, so it compares with the others; its parts do not.
    if stage == "engine" and spent["decode"]:
        stage = max(("decode", "transform"), key=spent.__getitem__)
    return stage, f"The trainer waits {share:.0%} of its time, mostly for {_ADVICE[stage]}."
