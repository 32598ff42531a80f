"""Two one-core servers against one, in alternating rounds: python benchmarks/two_servers.py PHOTOS

Each server is pinned to a core of its own, and the client runs on any core.
The exit status is 1 if two servers give less than 1.8 times the throughput of one.
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from harness import exit_with, rounds_parser, scratch_folder

from feedline import Loader, presets
from feedline._transport.query import fetch_status
from feedline_server.cli.bench.results import Quartiles
from feedline_server.cli.bench.rounds import RoundLength, RoundRunner, TimedLoader

TARGET = 1.8


class Client(TimedLoader):
    """One loader, which is the only client of its servers."""

    def __init__(self, recipe, addresses):
        self._addresses = addresses
        self._loader = Loader(recipe.replace(last_batch="wrap"), addresses, repeat=None)
        self._batches = iter(self._loader)
        self.burst_size = len(addresses)

    def next_batch(self):
        return next(self._batches)["image"]

    def details(self):
        return self._loader.stats()

    def cpu_seconds(self):
        return time.process_time() + sum(status["cpu_seconds"] for status in self._statuses())

    def is_idle(self):
        time.sleep(0.02)
        clients = [client for status in self._statuses() for client in status["clients"]]
        made = sum(client["samples_served"] for client in clients) // self._loader.recipe.batch_size
        self.prefetched = max(0, made - self._loader.stats()["batches"])
        return not any(client["open_requests"] for client in clients)

    def close(self):
        self._loader.close()

    def _statuses(self):
        return [fetch_status(address, None, 10) for address in self._addresses]


@contextmanager
def server_on(core, photos):
    command = ["taskset", "--cpu-list", str(core), sys.executable, "-m", "feedline_server", "serve"]
    command += ["--root", photos, "--device", "cpu", "--threads", "1"]
    with subprocess.Popen([*command, "--bind", "tcp://127.0.0.1:*"], stdout=subprocess.PIPE) as run:
        try:
            if not (line := run.stdout.readline()):
                sys.exit("A server did not start.")
            yield line.split()[-1].decode()
        finally:
            run.terminate()


def separate_cores():
    """Two CPUs on different physical cores. Hyperthreads of one core are the last resort."""
    usable = sorted(os.sched_getaffinity(0))
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    by_core = {Path(topology.format(cpu)).read_text(): cpu for cpu in usable}
    if len(usable) < 2:
        sys.exit("This needs two cores.")
    if len(by_core) < 2:
        print("The only two CPUs are threads of one core, which cannot do twice the work.")
        return usable[:2]
    return list(by_core.values())[:2]


def main():
    flags = rounds_parser(__doc__, rounds=9, seconds=2.0).parse_args()
    recipe = presets.imagenet_train(flags.photos, batch_size=64)
    first, second = separate_cores()
    with scratch_folder(), ExitStack() as stack:
        # The single server is a third process, so that the two sides cannot share batches.
        single, *pair = (
            stack.enter_context(server_on(core, flags.photos)) for core in (first, first, second)
        )
        runner = stack.enter_context(RoundRunner(flags.rounds, RoundLength(flags.seconds)))
        processes = [
            runner.add("one server", partial(Client, recipe, [single])),
            runner.add("two servers", partial(Client, recipe, pair)),
        ]
        runner.run()
    one, two = (
        [measured.images_per_second for measured in process.rounds] for process in processes
    )
    for process, rates in zip(processes, (one, two), strict=True):
        cpu = statistics.median(measured.cpu_seconds_per_image for measured in process.rounds)
        shares = " + ".join(map(str, process.details["batches_by_server"].values()))
        print(
            f"{process.name}: {statistics.median(rates):,.0f} images/s, {1e6 * cpu:.0f} µs of CPU "
            f"per image, {shares} batches over {process.details['transport']}"
        )
    ratio = Quartiles.of([b / a for a, b in zip(one, two, strict=True)])
    passed = ratio.median >= TARGET
    print(
        f"{'PASS' if passed else 'FAIL'}  two servers / one: {ratio.median:.2f}x "
        f"(quartiles {ratio.low:.2f}-{ratio.high:.2f}; target {TARGET}x)"
    )
    return int(not passed)


if __name__ == "__main__":
    exit_with(main)
