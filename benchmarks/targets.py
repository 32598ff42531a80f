"""The speed targets, each as a ratio from alternating rounds.

Usage: python benchmarks/targets.py PHOTOS [CASE...]. PHOTOS are class folders.
The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from speed import write_shards
from target_contestants import NO_ENGINE, Counted, Jobs, on_slow_storage

from feedline import Loader, presets
from feedline_server.cli.bench.contest import Contest
from feedline_server.cli.bench.peers import make_peer
from feedline_server.cli.bench.results import Spread
from feedline_server.cli.bench.rounds import Length
from feedline_server.cli.bench.served import ServerChoice
from feedline_server.cli.bench.work import restate


def served(recipe, **options):
    return partial(Counted, recipe, ServerChoice(options={"device": "cpu", **options}))


def cpu(lane):
    return statistics.median(each.cpu_seconds_an_image for each in lane.rounds)


class Targets:
    def __init__(self, photos, scratch, rounds):
        self.photos, self.scratch, self.rounds = photos, scratch, rounds
        self.train = presets.imagenet_train(photos, batch_size=64)
        self.missed = 0

    def race(self, ours, theirs, seconds=1.0):
        """`theirs` may be a recipe, for plain DALI to run."""
        with Contest(self.rounds, Length(seconds)) as contest:
            first = contest.enter("feedline", ours)
            if not callable(theirs):
                work = restate(theirs, self.scratch).beside(first.facts)
                theirs = partial(make_peer, "dali", work)
            second = contest.enter("other", theirs)
            contest.run()
        return first, second

    def judge(self, what, figure, passed):
        self.missed += not passed
        print(f"{'PASS' if passed else 'FAIL'}  {what}: {figure}", flush=True)

    def ratio(self, what, target, lanes):
        ours, theirs = ([each.images_per_second for each in lane.rounds] for lane in lanes)
        ratio = Spread.of(np.divide(ours, theirs).tolist())
        figure = (
            f"{ratio.median:.2f}x (quartiles {ratio.low:.2f}-{ratio.high:.2f}; target {target}x; "
            f"{statistics.median(ours):,.0f} and {statistics.median(theirs):,.0f} images/s)"
        )
        self.judge(what, figure, ratio.median >= target)

    def share_of_dali(self, what, target, seconds, dali):
        share = seconds / cpu(dali)
        figure = (
            f"{share:.2%} ({1e6 * seconds:.0f} of {1e6 * cpu(dali):.0f} µs; target {target:.1%})"
        )
        self.judge(what, figure, share <= target)

    def case_plain(self):
        self.ratio("train, no cache / DALI", 1.8, self.race(served(self.train), self.train))

    def case_cache(self):
        ours, dali = self.race(served(self.train, cache="2GB"), self.train)
        self.ratio("train, cached / DALI", 6, (ours, dali))
        self.share_of_dali("client's CPU / DALI's", 0.01, ours.facts["client_cpu"], dali)

    def case_eval(self):
        recipe = presets.imagenet_eval(self.photos, batch_size=64)
        self.ratio("eval, cached / DALI", 15, self.race(served(recipe, cache="2GB"), recipe))

    def case_half(self):
        paths = restate(self.train, self.scratch).data.paths
        half = sum(3 * int(np.prod(Image.open(path).size)) for path in paths) // 2
        lanes = self.race(served(self.train, cache=half), served(self.train))
        self.ratio("half a cache / none", 1, lanes)
        hits, used = lanes[0].facts["hit_rate"], lanes[0].facts["cache_used"]
        figure = f"{hits:.1%} (target 45%), using {used / half:.1%} of its size"
        self.judge("half a cache, hit rate", figure, hits >= 0.45 and used <= half)

    def case_jobs(self):
        self.ratio(
            "four jobs / one", 3, self.race(partial(Jobs, self.train, 4), served(self.train))
        )

    def case_overhead(self):
        shards = presets.imagenet_train(write_shards(self.photos, self.scratch), batch_size=64)
        flags = ["serve", "--root", "/", "--device", "cpu", "--bind", "tcp://127.0.0.1:*"]
        command = [sys.executable, "-c", NO_ENGINE, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                address = server.stdout.readline().split()[-1].decode()
                ours, dali = self.race(partial(Counted, shards, ServerChoice(address)), shards)
            finally:
                server.terminate()
        self.share_of_dali("all but the engine / DALI's CPU", 0.015, cpu(ours), dali)
        rate = statistics.median(each.images_per_second for each in ours.rounds)
        print(f"      with no engine, one server and one client pass {rate:,.0f} images/s")

    def case_large(self):
        folder = write_mosaics(restate(self.train, self.scratch).data.paths, self.scratch / "large")
        full = presets.imagenet_eval(folder, batch_size=16)
        reduced = presets.imagenet_eval(folder, batch_size=16, reduced_decode=True)
        self.ratio("12 megapixels, reduced / DALI", 3, self.race(served(reduced), full, 2.0))
        a, b = (
            next(iter(Loader(presets.imagenet_eval(folder, batch_size=16, **options))))["image"]
            for options in ({"dtype": "uint8"}, {"dtype": "uint8", "reduced_decode": True})
        )
        difference = np.abs(a.astype(int) - b)
        print(f"      pixels differ by {difference.mean():.2f} levels, at most {difference.max()}")

    def case_latency(self):
        slow = partial(on_slow_storage, self.train, 5, self.scratch)
        self.ratio("5 ms a file / none", 0.9, self.race(slow, served(self.train)))


def write_mosaics(paths, folder, count=16):
    """12 megapixels of real photos each, at 1.5 times their size: about 4 MB, as from a phone."""
    (folder / "all").mkdir(parents=True)
    for number in range(count):
        mosaic = Image.new("RGB", (4000, 3000))
        for tile in range(25):
            photo = Image.open(paths[(25 * number + tile) % len(paths)]).convert("RGB")
            mosaic.paste(photo.resize((800, 600)), (tile % 5 * 800, tile // 5 * 600))
        mosaic.save(folder / "all" / f"{number}.jpg", quality=92)
    return folder


def main():
    cases = [name.removeprefix("case_") for name in vars(Targets) if name.startswith("case_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; by default all")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        targets = Targets(str(Path(flags.photos).absolute()), Path(scratch), flags.rounds)
        for case in flags.cases or cases:
            getattr(targets, f"case_{case}")()
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
