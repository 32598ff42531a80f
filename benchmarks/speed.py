"""`imagenet_train` through a server against plain DALI, from class folders and from TFRecord.

Usage: python benchmarks/speed.py PHOTOS. The exit status is 1 if a ratio is under the target.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from feedline import FeedlineError, presets
from feedline_loader.sources.tfrecord.writer import encode_example, frame_record
from feedline_server.cli.bench.compare import compare
from feedline_server.cli.bench.peers import make_peer
from feedline_server.cli.bench.results import Result, Setting
from feedline_server.cli.bench.rounds import Length
from feedline_server.cli.bench.served import ServerChoice
from feedline_server.cli.bench.table import print_results
from feedline_server.cli.bench.work import Files, restate

TARGET = 1.5
BATCH_SIZE = 64
SHARDS = 4


def write_shards(photos: str, folder: Path) -> Path:
    files = restate(presets.imagenet_train(photos, batch_size=BATCH_SIZE), folder).data
    if not isinstance(files, Files):
        sys.exit("PHOTOS must be class folders or a list file.")
    samples = list(zip(files.paths, files.labels, strict=True))
    (shards := folder / "shards").mkdir()
    for number in range(SHARDS):
        with open(shards / f"train-{number:05}-of-{SHARDS:05}", "wb") as shard:
            for path, label in samples[number::SHARDS]:
                features = {"image/encoded": Path(path).read_bytes(), "image/class/label": [label]}
                shard.write(frame_record(encode_example(features)))
    return shards


def meets_target(title: str, source: str | Path, rounds: int, seconds: float) -> bool:
    results = compare(
        presets.imagenet_train(source, batch_size=BATCH_SIZE),
        {"dali": partial(make_peer, "dali")},
        [Setting(BATCH_SIZE)],
        ServerChoice(options={"device": "cpu"}),
        rounds,
        Length(seconds),
    )
    return report(title, results, rounds, TARGET)


def report(title: str, results: list[Result], rounds: int, target: float) -> bool:
    """Print Feedline's result and one peer's, and say whether their ratio meets the target."""
    ours, peer = results
    print(f"{title}: {ours.samples:,} photos, {ours.threads} threads, {rounds} rounds")
    print_results(results)
    assert peer.feedline_ratio is not None
    passed = peer.feedline_ratio.median >= target
    print(f"{'PASS' if passed else 'FAIL'}: the target is {target}x\n", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=1.0, help="of one round")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sources = {"Folders": flags.photos, "TFRecord": write_shards(flags.photos, Path(folder))}
        passed = [meets_target(*each, flags.rounds, flags.seconds) for each in sources.items()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FeedlineError as error:
        sys.exit(str(error))
