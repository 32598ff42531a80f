"""Large data sets through a real server: time to the first batch, memory, and other clients.

    python benchmarks/scale.py [--small 1280000] [--large 14000000]
    python benchmarks/scale.py --webdataset [10000000]

The first form measures list files, a folder and TFRecord shards. It needs about 2 GB of temporary
disk space and of memory. The second measures WebDataset shards of 10,000 samples, and a tenth as
many. Those shards are hard links to one file, so they take little disk space, and are indexed from
the page cache. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import csv
import io
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil
from PIL import Image

from feedline import Loader, Recipe, presets
from feedline._sampling.order import Order
from feedline_loader.sources.tfrecord.example import encode_example
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_protocol.messages import DatasetInfo

BATCH = 64
SHARDS = 2000
OPEN_FILES = 1024
FOLDER_FILES = 50_000
TIMEOUT_SECONDS = 1.0
MAX_REOPEN_SECONDS = 0.5
MAX_STALL_SECONDS = 1.0
SAMPLES_PER_TAR = 10_000
MAX_INDEXED_SECONDS = 5
MAX_BYTES_PER_SAMPLE = 32
# Indexing costs the same for each sample, so its growth is the data's, give or take the noise.
GROWTH_TOLERANCE = 1.1


@dataclass
class Server:
    address: str
    process: psutil.Process

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def memory(self, kind: str) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(rf"{kind}:\s+(\d+)", status)[0])


@dataclass
class FirstBatchCost:
    """The cost from creating a loader to its first batch. `cpu` is the server plus the client."""

    wall: float
    cpu: float
    held: int
    peak: int
    progress_lines: int


class Checks:
    def __init__(self) -> None:
        self.missed = 0

    def record(self, what: str, figure: str, passed: bool) -> None:
        self.missed += not passed
        print(f"{'pass' if passed else 'FAIL'}  {what}: {figure}", flush=True)

    def at_most(self, what: str, value: float, limit: float, unit: str) -> None:
        self.record(what, f"{value:.2f}{unit} (at most {limit:.4g}{unit})", value <= limit)


def jpeg() -> bytes:
    buffer = io.BytesIO()
    Image.effect_noise((48, 48), 40).convert("RGB").save(buffer, "JPEG")
    return buffer.getvalue()


def recipe_for(source: Path) -> Recipe:
    return presets.imagenet_train(source, batch_size=BATCH, size=32)


def name_of(index: int) -> str:
    return f"n{index % 1000:08}/n{index % 1000:08}_{index:08}.JPEG"


def write_images(folder: Path, indexes: list[int]) -> Path:
    image = jpeg()
    for index in indexes:
        path = folder / name_of(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image)
    return folder


def write_list(folder: Path, count: int) -> Path:
    """Every line names another file. Only those that the first batch needs exist."""
    path = folder / "train.csv"
    shuffled = Order(recipe_for(path), DatasetInfo(count, "", "", ())).ids(0, range(BATCH))
    write_images(folder, [*range(100), *shuffled.tolist()])
    with path.open("w") as file:
        file.writelines(f"{name_of(index)},{index % 1000}\n" for index in range(count))
    return path


def write_shards(folder: Path) -> Path:
    folder.mkdir()
    image = jpeg()
    for shard in range(SHARDS):
        examples = ({"image": image, "label": [4 * shard + record]} for record in range(4))
        records = b"".join(frame_record(encode_example(example)) for example in examples)
        (folder / f"train-{shard:05}-of-{SHARDS:05}").write_bytes(records)
    return folder


def write_tars(folder: Path, shards: int) -> Path:
    """Returns the brace pattern of shards whose samples have an image, a caption and a label."""
    folder.mkdir()
    image = jpeg()
    with tarfile.open(first := folder / "00000.tar", "w") as archive:
        for index in range(SAMPLES_PER_TAR):
            members = {"jpg": image, "txt": b"photo %d" % index, "cls": b"%d" % (index % 1000)}
            for extension, data in members.items():
                member = tarfile.TarInfo(f"{index:09}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    for shard in range(1, shards):
        (folder / f"{shard:05}.tar").hardlink_to(first)
    return folder / f"{{00000..{shards - 1:05}}}.tar"


@contextlib.contextmanager
def serving(root: Path) -> Iterator[Server]:
    """A new server that has already served one batch, so that its start-up is not measured."""
    command = [sys.executable, "-m", "feedline_server", "serve", "--root", str(root)]
    command += ["--device", "cpu", "--bind", "tcp://127.0.0.1:*", "--cache-dir", f"{root}/cache"]
    log = root / "server.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            assert process.stdout is not None
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
            if not (ready := process.stdout.readline()):
                sys.exit(f"The server did not start:\n{log.read_text()}")
            address = ready.split()[-1]
            with Loader(recipe_for(root / "few"), address) as loader:
                next(iter(loader))
            yield Server(address, psutil.Process(process.pid))
        finally:
            process.terminate()


def first_batch(server: Server, source: Path) -> FirstBatchCost:
    before = server.memory("VmRSS")
    wall, cpu = time.perf_counter(), time.process_time() + server.cpu_seconds()
    with (
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        Loader(recipe_for(source), server.address, timeout=TIMEOUT_SECONDS, prefetch=0) as loader,
    ):
        next(iter(loader))
        assert loader.stats()["bad_samples"] == 0
        return FirstBatchCost(
            time.perf_counter() - wall,
            time.process_time() + server.cpu_seconds() - cpu,
            server.memory("VmRSS") - before,
            server.memory("VmHWM") - before,
            stderr.getvalue().count("feedline: "),
        )


@contextlib.contextmanager
def second_client(server: Server, source: Path) -> Iterator[list[float]]:
    """Run a second client during the block, and collect its wait for each batch."""
    waits: list[float] = []
    done = threading.Event()

    def train() -> None:
        recipe = recipe_for(source).replace(batch_size=4)
        with Loader(recipe, server.address, repeat=None, prefetch=0) as loader:
            batches = iter(loader)
            while not done.wait(0.5):
                began = time.perf_counter()
                next(batches)
                waits.append(time.perf_counter() - began)

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield waits
    finally:
        done.set()
        thread.join()


def csv_seconds(path: Path) -> tuple[float, float]:
    """Wall and CPU time to walk the rows without keeping them."""
    wall, cpu = time.perf_counter(), time.process_time()
    with path.open(newline="") as file:
        for _ in csv.reader(file):
            pass
    return time.perf_counter() - wall, time.process_time() - cpu


def open_a_copy(root: Path, listed: Path, number: int) -> FirstBatchCost:
    copy = Path(shutil.copy(listed, listed.with_stem(f"copy{number}")))
    with serving(root) as server:
        return first_batch(server, copy)


def measure(root: Path, small: int, large: int, checks: Checks) -> None:
    write_images(root / "few", [1000 * index for index in range(BATCH)])
    sources = {
        f"a list of {small:,}": (small_list := write_list(root / "small", small)),
        f"a list of {large:,}": (large_list := write_list(root / "large", large)),
        f"a folder of {FOLDER_FILES:,}": write_images(root / "folder", [*range(FOLDER_FILES)]),
        f"{SHARDS:,} shards": (shards := write_shards(root / "shards")),
    }
    with serving(root) as server:
        wall, cpu = csv_seconds(small_list)
        first = first_batch(server, small_list)
    print(f"csv module: {wall:.2f} s, {cpu:.2f} s of CPU. Feedline: {first}")
    checks.at_most("First batch against csv, wall", first.wall / wall, 10, "x")
    checks.at_most("First batch against csv, CPU", first.cpu / cpu, 10, "x")

    smalls = [first, *(open_a_copy(root, small_list, number) for number in range(3))]
    with serving(root) as server:
        big = first_batch(server, large_list)
        # A single short measurement is noisy, so take the median of several before and after.
        smalls += [open_a_copy(root, small_list, number) for number in range(3, 6)]
        first = FirstBatchCost(*map(statistics.median, zip(*map(astuple, smalls), strict=True)))
        print(f"{small:,} samples, median of {len(smalls)}: {first}")
        print(f"{large:,} samples: {big}")
        for what, kind in (
            ("wall time", "wall"),
            ("CPU time", "cpu"),
            ("memory held", "held"),
            ("peak memory", "peak"),
        ):
            growth = getattr(big, kind) / getattr(first, kind)
            checks.at_most(f"Growth of {what}", growth, large / small, "x")
        checks.at_most("Memory held per sample", big.held / large, 150, " bytes")
        checks.record(
            "Progress in the client", f"{big.progress_lines} lines", big.progress_lines > 0
        )
        figure = f"{big.wall:.1f} s with timeout={TIMEOUT_SECONDS:g}"
        checks.record("A scan outlasts the timeout", figure, big.wall > TIMEOUT_SECONDS)
        # Scan again, so that the second client's work does not affect the figures above.
        large_list.touch()
        with second_client(server, root / "few") as waits:
            first_batch(server, large_list)
        checks.at_most("Another client's longest wait", max(waits), MAX_STALL_SECONDS, " s")

        with Loader(recipe_for(shards), server.address) as loader:
            labels = sorted(label for batch in loader for label in batch["label"].tolist())
        figure = f"{len(labels):,} samples, {server.process.num_fds()} files open"
        whole = labels == list(range(4 * SHARDS))
        checks.record(f"{SHARDS:,} shards under a limit of {OPEN_FILES:,} files", figure, whole)
        first_batch(server, root / "folder")

    with serving(root) as server:
        for what, source in sources.items():
            again = first_batch(server, source)
            for kind, seconds in (("wall", again.wall), ("CPU", again.cpu)):
                checks.at_most(f"Reopening {what}, {kind}", seconds, MAX_REOPEN_SECONDS, " s")


def measure_webdataset(root: Path, samples: int, checks: Checks) -> None:
    write_images(root / "few", [1000 * index for index in range(BATCH)])
    large = max(10, samples // SAMPLES_PER_TAR)
    indexing, reopening = [], []
    for shards in (small := large // 10, large):
        pattern = write_tars(root / f"tars{shards}", shards)
        for what, costs in (("not indexed", indexing), ("indexed", reopening)):
            with serving(root) as server:
                costs.append(first_batch(server, pattern))
            print(f"{shards * SAMPLES_PER_TAR:,} samples, {what}: {costs[-1]}", flush=True)
    checks.at_most("First batch once indexed", reopening[1].wall, MAX_INDEXED_SECONDS, " s")
    for what, costs in (("indexing", indexing), ("reopening", reopening)):
        held = costs[1].held / (large * SAMPLES_PER_TAR)
        checks.at_most(f"Memory per sample after {what}", held, MAX_BYTES_PER_SAMPLE, " bytes")
        limit = large / small * (GROWTH_TOLERANCE if costs is indexing else 1)
        checks.at_most(f"Growth of CPU time for {what}", costs[1].cpu / costs[0].cpu, limit, "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=1_280_000)
    parser.add_argument("--large", type=int, default=14_000_000)
    parser.add_argument("--webdataset", type=int, nargs="?", const=10_000_000, metavar="SAMPLES")
    arguments = parser.parse_args()
    checks = Checks()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.webdataset:
            measure_webdataset(Path(folder), arguments.webdataset, checks)
        else:
            measure(Path(folder), arguments.small, arguments.large, checks)
    sys.exit(checks.missed > 0)


if __name__ == "__main__":
    main()
