"""The speed targets, each as a ratio from alternating rounds.

Usage: python benchmarks/targets.py PHOTOS [CASE...]. PHOTOS is a folder with JPEGs at any depth.
The exit status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
from epochs import prefix_for, run_epochs
from gil_clock import GilClock
from harness import Server, build_shim, scratch_folder
from photo_sets import find_jpegs, write_copies, write_mosaics, write_shards, write_small
from PIL import Image

from feedline import Loader, presets
from feedline_loader.cores import available_cores
from feedline_loader.sources import open_source
from feedline_loader.sources.base import SourceContext
from feedline_loader.storage.roots import Roots
from feedline_server.cli.bench.baselines import find_baseline
from feedline_server.cli.bench.feedline_client import FeedlineLoader, ServerSettings
from feedline_server.cli.bench.results import Quartiles
from feedline_server.cli.bench.rounds import RoundLength, RoundRunner
from feedline_server.cli.bench.workload import workload_for

COUNT = 1000
FIRST_EPOCH_COUNT = 2000
CPU_SERVER = ServerSettings(options={"device": "cpu"})

# Makes a real server's engine do no work.
NO_ENGINE = """
from feedline_loader.engines.cpu.engine import TunedEngine
assert TunedEngine.new_runner
TunedEngine.new_runner = lambda self: lambda job, outputs: {}
"""
NO_ENGINE_IN_RELEASE = NO_ENGINE.replace("cpu.engine", "tuned").replace("new_runner", "runner")


class AfterFirstEpoch(FeedlineLoader):
    """Reads one epoch at the start. Also reports the cache's hit rate and the client's CPU time."""

    _first = None

    def __init__(self, recipe, server):
        super().__init__(recipe, server)
        for _ in range(0, self._loaders[0].num_samples, recipe.batch_size or 1):
            self.next_batch()

    def details(self):
        cache, samples = self._status()["cache"], self._loaders[0].stats()["samples"]
        now = (cache["hits"], cache["misses"], time.process_time(), samples)
        # The first call follows the warm-up round, which does not count.
        self._first = self._first or now
        hits, misses, cpu, samples = (a - b for a, b in zip(now, self._first, strict=True))
        return super().details() | {
            "hit_rate": hits / max(1, hits + misses),
            "cache_used": cache["used"],
            "client_cpu": cpu / max(1, samples),
        }


class SingleSamples(AfterFirstEpoch):
    """The PyTorch adapter, on a recipe with `batch_size=None`."""

    def __init__(self, recipe):
        import feedline.torch

        self.loader_class = feedline.torch.Loader
        super().__init__(recipe, CPU_SERVER)

    def next_batch(self):
        return [super().next_batch()]


class SeveralJobs(FeedlineLoader):
    """Several independent jobs with the same recipe and seed, alternately NumPy and PyTorch."""

    def __init__(self, recipe, count):
        import feedline.torch

        super().__init__(recipe, CPU_SERVER)
        first = self._loaders[0]
        kinds = [(Loader, feedline.torch.Loader)[number % 2] for number in range(1, count)]
        others = [self._exit_stack.enter_context(kind(first.recipe, repeat=None)) for kind in kinds]
        self._jobs = [next(self._streams), *map(iter, others)]
        self._loaders += others
        self._batches_read = 0
        self.burst_size = count

    def next_batch(self):
        self._batches_read += 1
        return next(self._jobs[self._batches_read % len(self._jobs)])["image"]


def on_slow_storage(recipe, milliseconds, scratch):
    # This runs in the loader's own process, whose private server inherits the variables.
    library = build_shim("slow_open", scratch)
    os.environ.update(LD_PRELOAD=str(library), SLOW_OPEN_MS=str(milliseconds))
    return AfterFirstEpoch(recipe, CPU_SERVER)


def on_cpu_server(recipe, **options):
    return partial(AfterFirstEpoch, recipe, ServerSettings(options={"device": "cpu", **options}))


def dali_on_cifar(workload):
    """Plain DALI doing the work of `cifar_train`. One slice both pads and crops."""
    from nvidia.dali import fn, types

    from feedline_server.cli.bench.baselines.dali import Baseline

    class Cifar(Baseline):
        def transform(self, encoded, workload):
            images = fn.decoders.image(encoded, device="cpu", output_type=types.RGB)
            corner = fn.random.uniform(values=list(range(-4, 5)), shape=[2], dtype=types.INT32)
            images = fn.slice(
                images, start=corner, shape=[32, 32], axes=[0, 1], out_of_bounds_policy="pad"
            )
            return fn.crop_mirror_normalize(
                images, mirror=fn.random.coin_flip(), mean=workload.mean, std=workload.std
            )

    return Cifar(workload)


def torch_single_samples(workload):
    """PyTorch's DataLoader with `batch_size=None`, at its best worker count."""
    from feedline_server.cli.bench.baselines.pytorch import Baseline

    warnings.filterwarnings("ignore", "This DataLoader will create")

    class Single(Baseline):
        def next_batch(self):
            return [super().next_batch()]

    return Single(replace(workload, batch_size=None))


def cpu_per_image(process):
    return statistics.median(measured.cpu_seconds_per_image for measured in process.rounds)


def rates_of(process):
    return [measured.images_per_second for measured in process.rounds]


class Targets:
    def __init__(self, jpegs, scratch, rounds, release):
        self.jpegs, self.scratch, self.rounds, self.release = jpegs, scratch, rounds, release
        self.missed = 0

    @cached_property
    def photos(self):
        return write_copies(self.jpegs, self.scratch / "photos", COUNT)

    @cached_property
    def train(self):
        return presets.imagenet_train(self.photos, batch_size=64)

    @cached_property
    def shards(self):
        return write_shards(find_jpegs(self.photos), self.scratch / "shards")

    @cached_property
    def train_from_shards(self):
        return presets.imagenet_train(self.shards, batch_size=64)

    def start_server(self, **how):
        threads = ("--threads", str(available_cores()))
        return closing(Server(self.scratch, "tcp://127.0.0.1:*", *threads, **how))

    def time_pair(self, ours, theirs, seconds=1.0, baseline=None):
        """Time two loaders. `theirs` is a factory, or a recipe for `baseline` or DALI to run."""
        with RoundRunner(self.rounds, RoundLength(seconds)) as runner:
            first = runner.add("feedline", ours)
            if not callable(theirs):
                workload = workload_for(theirs, self.scratch).match_server(first.details)
                theirs = partial(baseline or find_baseline("dali"), workload)
            second = runner.add("other", theirs)
            runner.run()
        return first, second

    def record(self, what, figure, passed):
        self.missed += not passed
        print(f"{'PASS' if passed else 'FAIL'}  {what}: {figure}", flush=True)

    def check_rates(self, what, target, ours, theirs):
        ratio = Quartiles.of(np.divide(ours, theirs).tolist())
        figure = (
            f"{ratio.median:.2f}x (quartiles {ratio.low:.2f}-{ratio.high:.2f}; target {target}x; "
            f"{statistics.median(ours):,.0f} and {statistics.median(theirs):,.0f} images/s)"
        )
        self.record(what, figure, ratio.median >= target)

    def check_ratio(self, what, target, processes):
        self.check_rates(what, target, *map(rates_of, processes))
        ours, theirs = (1e6 * cpu_per_image(process) for process in processes)
        print(f"      CPU time per image: {ours:,.0f} and {theirs:,.0f} µs")

    def check_against_dali(self, what, target, recipe, **options):
        # Without a cache, a second holds so few groups of batches that one more is 10% of the rate.
        seconds = 1.0 if "cache" in options else 4.0
        processes = self.time_pair(on_cpu_server(recipe, **options), recipe, seconds)
        self.check_ratio(f"{what} / DALI", target, processes)
        return processes

    def check_share_of_dali(self, what, target, seconds, dali):
        total = cpu_per_image(dali)
        share = seconds / total
        figure = f"{share:.2%} ({1e6 * seconds:.1f} of {1e6 * total:.0f} µs; target {target:.1%})"
        self.record(what, figure, share <= target)

    def check_cifar(self, what, target, suffix, **options):
        folder = write_small(self.jpegs, self.scratch / f"small-{suffix}", suffix)
        ours = on_cpu_server(presets.cifar_train(folder, batch_size=512), **options)
        # This recipe only tells DALI the files, the batch size and some mean and deviation.
        files = presets.imagenet_train(folder, batch_size=512)
        processes = self.time_pair(ours, files, baseline=dali_on_cifar)
        self.check_ratio(f"32 x 32 {what}, batch 512 / DALI", target, processes)

    def case_folders(self):
        self.check_against_dali("train from folders, no cache", 2.5, self.train)

    def case_tfrecord(self):
        self.check_against_dali("train from TFRecord, no cache", 2.5, self.train_from_shards)

    def case_first(self):
        """Each round is one whole epoch, on a new server with an empty cache folder."""
        photos = write_copies(self.jpegs, self.scratch / "first", FIRST_EPOCH_COUNT)
        rates = {None: [], self.release: []}
        for number in range(self.rounds):
            for checkout in reversed(rates) if number % 2 else rates:
                cache_dir = self.scratch / f"first-cache-{number}-{bool(checkout)}"
                result = run_epochs(checkout, cache_dir, "imagenet_train", photos, 1, digest=False)
                rates[checkout].append(result["images_per_second"])
        self.check_rates("train, first epoch / the release", 0.9, *rates.values())

    def case_pixels(self):
        """Two epochs from an empty cache folder, and the same two after a restart."""
        photos = write_copies(self.jpegs, self.scratch / "pixels", min(len(self.jpegs), COUNT))
        for preset in ("imagenet_train", "imagenet_eval"):
            expected, *runs = (
                run_epochs(checkout, self.scratch / f"{preset}-{name}", preset, photos, 2, True)
                for checkout, name in ((self.release, "release"), (None, "new"), (None, "new"))
            )
            pairs = [zip(expected["digests"], run["digests"], strict=True) for run in runs]
            equal = [a == b for rows in pairs for a, b in rows]
            figure = f"{sum(equal):,} of {len(equal):,} samples"
            self.record(f"{preset}, equal to the release's", figure, all(equal))

    def case_eval(self):
        recipe = presets.imagenet_eval(self.photos, batch_size=64)
        self.check_against_dali("eval, no cache", 2.8, recipe)

    def case_cache(self):
        ours, dali = self.check_against_dali("train, cached", 12, self.train, cache="2GB")
        self.check_share_of_dali("client's CPU / DALI's", 0.01, ours.details["client_cpu"], dali)

    def case_eval_cache(self):
        recipe = presets.imagenet_eval(self.photos, batch_size=64)
        self.check_against_dali("eval, cached", 15, recipe, cache="2GB")

    def case_eval_uint8(self):
        recipe = presets.imagenet_eval(self.photos, batch_size=256, dtype="uint8")
        self.check_against_dali("eval, cached, uint8, batch 256", 45, recipe, cache="2GB")

    def case_cifar_jpeg(self):
        self.check_cifar("JPEG", 1.3, "jpg")

    def case_cifar_png(self):
        self.check_cifar("PNG", 1, "png")

    def case_cifar_cache(self):
        self.check_cifar("JPEG, cached", 3, "jpg", cache="2GB")

    def case_single(self):
        ours = partial(SingleSamples, presets.imagenet_train(self.photos, batch_size=None))
        processes = self.time_pair(ours, self.train, baseline=torch_single_samples)
        self.check_ratio("batch_size=None / PyTorch's DataLoader", 1, processes)

    def case_half(self):
        paths = find_jpegs(self.photos)
        half = sum(3 * int(np.prod(Image.open(path).size)) for path in paths) // 2
        processes = self.time_pair(on_cpu_server(self.train, cache=half), on_cpu_server(self.train))
        self.check_ratio("half a cache / none", 1, processes)
        hits, used = processes[0].details["hit_rate"], processes[0].details["cache_used"]
        figure = f"{hits:.1%} (target 45%), using {used / half:.1%} of its size"
        self.record("half a cache, hit rate", figure, hits >= 0.45 and used <= half)

    def case_jobs(self):
        self.check_ratio(
            "four jobs / one",
            3,
            self.time_pair(partial(SeveralJobs, self.train, 4), on_cpu_server(self.train)),
        )

    def case_overhead(self):
        recipe = self.train_from_shards
        with self.start_server(prelude=NO_ENGINE) as server:
            ours = partial(AfterFirstEpoch, recipe, ServerSettings(server.address))
            ours, dali = self.time_pair(ours, recipe)
        self.check_share_of_dali(
            "all but the engine / DALI's CPU", 0.015, cpu_per_image(ours), dali
        )
        print(f"      reading the records alone takes {1e6 * self.seconds_to_read():.1f} µs")

    def seconds_to_read(self):
        """The CPU time per image to copy records from the page cache and verify them."""
        context = SourceContext(Roots([self.scratch]), self.scratch, self.scratch / "cache")
        source = open_source(self.train_from_shards.source, context)
        batches = np.random.default_rng(0).integers(source.count, size=(500, 64))
        began = time.thread_time()
        for ids in batches:
            source.read(ids, ["image"])
        return (time.thread_time() - began) / batches.size

    def case_no_engine(self):
        """Each round is 30 epochs in a new client. Each checkout has its own server."""
        preludes = {None: NO_ENGINE, self.release: NO_ENGINE_IN_RELEASE}
        for batch_size in (64, 256):
            options = {"batch_size": batch_size, "last_batch": "wrap", "dtype": "uint8"}
            rates = {checkout: [] for checkout in preludes}
            with ExitStack() as stack:
                servers = {
                    checkout: stack.enter_context(
                        self.start_server(prefix=prefix_for(checkout), prelude=prelude)
                    )
                    for checkout, prelude in preludes.items()
                }
                for number in range(self.rounds):
                    for checkout in reversed(rates) if number % 2 else rates:
                        run = partial(run_epochs, checkout, self.scratch, "imagenet_train")
                        result = run(self.shards, 30, False, servers[checkout].address, **options)
                        rates[checkout].append(result["images_per_second"])
            what = f"no engine, uint8, batch {batch_size} / the release"
            self.check_rates(what, 2.5, *rates.values())

    def case_gil(self):
        recipe = presets.imagenet_train(self.photos, batch_size=256, last_batch="wrap")
        clock = GilClock(self.scratch)
        print(f"      on a known load, the GIL clock reads {clock.check():.1%}")
        # One unbroken stream: between alternating rounds, status requests would hold the GIL too.
        readings = []
        with (
            self.start_server(prefix=clock.prefix, prelude=clock.prelude) as server,
            Loader(recipe, server.address, repeat=None) as loader,
        ):
            batches = iter(loader)
            for _ in range(1 + self.rounds):
                before = clock.read()
                images = sum(len(batch.ids) for batch in islice(batches, 8))
                readings.append((clock.read() - before) / images)
        cpu, wall, holds = np.mean(readings[1:], axis=0)
        workload = replace(workload_for(recipe, self.scratch), threads=available_cores())
        with RoundRunner(self.rounds, RoundLength()) as runner:
            dali = runner.add("dali", partial(find_baseline("dali"), workload))
            runner.run()
        self.check_share_of_dali("server's CPU time with the GIL / DALI's CPU", 0.004, cpu, dali)
        # This includes the time for which a holder is blocked, or waits for a core.
        self.check_share_of_dali("elapsed time with the GIL / DALI's CPU", 0.004, wall, dali)
        print(f"      the server takes the GIL {holds:.2f} times per image")

    def case_large(self):
        folder = write_mosaics(self.jpegs, self.scratch / "large")
        full = presets.imagenet_eval(folder, batch_size=16)
        reduced = presets.imagenet_eval(folder, batch_size=16, reduced_decode=True)
        self.check_ratio(
            "12 megapixels, reduced / DALI", 3, self.time_pair(on_cpu_server(reduced), full, 2.0)
        )
        a, b = (
            next(iter(Loader(presets.imagenet_eval(folder, batch_size=16, **options))))["image"]
            for options in ({"dtype": "uint8"}, {"dtype": "uint8", "reduced_decode": True})
        )
        difference = np.abs(a.astype(int) - b)
        print(f"      pixels differ by {difference.mean():.2f} levels, at most {difference.max()}")

    def case_latency(self):
        slow = partial(on_slow_storage, self.train, 5, self.scratch)
        processes = self.time_pair(slow, on_cpu_server(self.train))
        if processes[0].details["stage_ms_per_batch"]["storage"] < 5:
            sys.exit("slow_open.c does not delay the call with which the server opens files.")
        self.check_ratio("5 ms per file / none", 0.9, processes)


def main():
    cases = [name.removeprefix("case_") for name in vars(Targets) if name.startswith("case_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--release", type=Path, help="a checkout with its C extensions built, for some cases"
    )
    flags = parser.parse_intermixed_args()
    chosen = flags.cases or cases
    if unknown := [case for case in chosen if case not in cases]:
        parser.error(f"the cases are {', '.join(cases)}, but not {', '.join(unknown)}")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not flags.release and {"first", "pixels", "no_engine"} & set(chosen):
        parser.error("first, pixels and no_engine need --release. Give it, or name other cases.")
    release = flags.release and flags.release.resolve()
    with scratch_folder() as scratch:
        targets = Targets(find_jpegs(flags.photos), scratch, flags.rounds, release)
        for case in chosen:
            getattr(targets, f"case_{case}")()
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
