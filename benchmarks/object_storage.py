"""What a distant bucket costs: python benchmarks/object_storage.py PHOTOS

PHOTOS is a folder with JPEGs at any depth. `rclone serve s3` serves copies of them on loopback,
behind a relay that holds each request back for 20 ms. Rounds alternate between the bucket and the
folder, with the disk cache off. Feedline has one core, and the store and its relay have another,
as they would be on another machine.

`--against` and `--obstore` add other servers to those rounds: that of another checkout, and two
that read with obstore (`pip install obstore`), on threads and with asyncio.

The same photos are then read as WebDataset and TFRecord shards, for whole epochs, with and without
a shuffle window. The relay counts the requests and the bytes.

The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import multiprocessing
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import Server

from feedline import Loader, Sampling, presets
from feedline_loader.sources.tfrecord.example import encode_example
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_server.cli.bench.feedline_client import FeedlineLoader, ServerSettings
from feedline_server.cli.bench.results import Quartiles
from feedline_server.cli.bench.rounds import RoundLength, RoundRunner

TARGET = 0.8
LATENCY = 0.02
COUNT = 1024
BATCH_SIZE = 64
SHARDS = 16
MAX_READS_PER_EPOCH = 1.2
MIN_SAMPLES_PER_REQUEST = 10

# The relay's process adds to these totals.
requests: Any = multiprocessing.RawValue("q")
bytes_sent: Any = multiprocessing.RawValue("q")


class Pipe(asyncio.Protocol):
    """Passes what it receives to `target`, after a delay."""

    def __init__(self, delay: float, target: asyncio.Transport) -> None:
        self.delay, self.target = delay, target

    def data_received(self, data: bytes) -> None:
        if self.delay:
            requests.value += data.startswith((b"GET ", b"HEAD "))
            asyncio.get_running_loop().call_later(self.delay, self.target.write, data)
        else:
            bytes_sent.value += len(data)
            self.target.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.target.close()


def relay(listener: socket.socket, port: int) -> None:
    async def serve() -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            client, _ = await loop.sock_accept(listener)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back, _ = await loop.create_connection(asyncio.Protocol, "127.0.0.1", port)
            front, _ = await loop.connect_accepted_socket(
                lambda back=back: Pipe(LATENCY, back), client
            )
            back.set_protocol(Pipe(0, front))

    asyncio.run(serve())


@contextlib.contextmanager
def distant_store(rclone: str, folder: Path) -> Iterator[str]:
    """Yields the store's endpoint. Each folder in `folder` is a bucket."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [rclone, "serve", "s3", str(folder), "--addr", f"127.0.0.1:{port}", "--quiet"]
    command += ["--auth-key", "dummy,dummy", "--etag-hash", "", "--config", os.devnull]
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(subprocess.Popen(command))
        stack.callback(store.kill)
        while not psutil.Process(store.pid).net_connections():
            if store.poll() is not None:
                sys.exit("rclone did not start. It must be version 1.65 or later.")
            time.sleep(0.05)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=256))
        delay = multiprocessing.get_context("fork").Process(target=relay, args=(listener, port))
        delay.start()
        stack.callback(delay.kill)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def isolate_aws_settings(endpoint: str) -> None:
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "FEEDLINE_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        FSSPEC_CONFIG_DIR=os.devnull,
    )


def cpu_seconds(server: Server) -> float:
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def compare_folders(servers: dict[str, Server], folder: Path, rounds: int, batches: int) -> bool:
    """Each server reads the bucket. The one named "bucket" reads the folder as well."""
    cases = {"folder": (servers["bucket"], str(folder))}
    cases |= {name: (server, "s3://photos") for name, server in servers.items()}
    with RoundRunner(rounds, RoundLength(batches=batches)) as runner:
        results = {}
        for name, (server, path) in cases.items():
            recipe = presets.imagenet_train(path, batch_size=BATCH_SIZE)
            factory = partial(FeedlineLoader, recipe, ServerSettings(server.address))
            results[name] = runner.add(name, factory).rounds
        runner.run()
    rates = {name: [each.images_per_second for each in results[name]] for name in cases}
    ratios = {
        name: Quartiles.of(np.divide(rates[name], rates["folder"]).tolist()) for name in cases
    }
    for name, ratio in ratios.items():
        cpu = statistics.median(each.cpu_seconds_per_image for each in results[name])
        print(
            f"{name}: {statistics.median(rates[name]):,.0f} images/s, {ratio.median:.2f} of the "
            f"folder (quartiles {ratio.low:.2f}-{ratio.high:.2f}), "
            f"{1000 * cpu:.2f} ms of CPU per image"
        )
    print(f"bucket / folder: {ratios['bucket'].median:.2f}, target {TARGET}", flush=True)
    return ratios["bucket"].median >= TARGET


def write_tar(path: Path, photos: Sequence[Path]) -> None:
    with tarfile.open(path, "w") as archive:
        for number, photo in enumerate(photos):
            for extension, data in {"jpg": photo.read_bytes(), "cls": b"%d" % (number % 8)}.items():
                member = tarfile.TarInfo(f"{number:05}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_tfrecord(path: Path, photos: Sequence[Path]) -> None:
    examples = ({"image": photo.read_bytes(), "label": [n % 8]} for n, photo in enumerate(photos))
    path.write_bytes(b"".join(frame_record(encode_example(example)) for example in examples))


def measure_epochs(server: Server, path: str, window: int | None, epochs: int) -> list[float]:
    """Images per second, the server's CPU milliseconds per image, and requests and bytes an epoch.

    The traffic includes what the loader prefetches of the epoch after the last.
    """
    sampling = Sampling(shuffle_window=window)
    recipe = presets.imagenet_train(path, batch_size=BATCH_SIZE, sampling=sampling)
    with Loader(recipe, server=server.address) as loader:
        len(loader)  # Opens the source, which builds the index the first time.
        before = cpu_seconds(server), requests.value, bytes_sent.value
        began = time.perf_counter()
        images = sum(len(batch.ids) for _ in range(epochs) for batch in loader)
        rate = images / (time.perf_counter() - began)
        after = cpu_seconds(server), requests.value, bytes_sent.value
    cpu, asked, fetched = (end - start for start, end in zip(before, after, strict=True))
    return [rate, 1000 * cpu / images, asked / epochs, fetched / epochs]


def compare_shards(server: Server, folder: Path, count: int, window: int, epochs: int) -> bool:
    url, stored = f"s3://shards/{folder.name}", sum(p.stat().st_size for p in folder.iterdir())
    results = {
        "local, window": measure_epochs(server, str(folder), window, 1),
        "bucket, window": measure_epochs(server, url, window, epochs),
        "bucket, no window": measure_epochs(server, url, None, 1),
    }
    for name, (rate, cpu, asked, fetched) in results.items():
        print(
            f"{folder.name}, {name}: {rate:,.0f} images/s "
            f"({rate / results['local, window'][0]:.2f} of local), {cpu:.2f} ms of CPU per image, "
            f"{asked:,.0f} requests an epoch for {fetched / stored:.2f} times the shards"
        )
    asked, fetched = results["bucket, window"][2:]
    print(
        f"{folder.name} with a window: {fetched / stored:.2f} times the shards an epoch "
        f"(at most {MAX_READS_PER_EPOCH}), {count / asked:.0f} samples a request "
        f"(at least {MIN_SAMPLES_PER_REQUEST})",
        flush=True,
    )
    return fetched <= MAX_READS_PER_EPOCH * stored and count >= MIN_SAMPLES_PER_REQUEST * asked


def server_preludes(obstore: bool, checkout: Path | None) -> dict[str, str]:
    """For each server to compare, the code that it runs first."""
    preludes = {"bucket": ""}
    if checkout:
        packages = [str(checkout / name) for name in ("protocol", "loader", "server", "clients")]
        preludes[f"bucket, {checkout}"] = f"import sys; sys.path[:0] = {packages!r}"
    for form in ("threads", "asyncio") if obstore else ():
        preludes[f"bucket, obstore ({form})"] = (
            f"import sys; sys.path.append({str(Path(__file__).parent)!r}); "
            f"import obstore_reads; obstore_reads.use_{form}()"
        )
    return preludes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rclone", default=shutil.which("rclone"), help="the program's path")
    parser.add_argument("--only", choices=["folder", "shards"])
    parser.add_argument("--rounds", type=int, default=5, help="rounds of the folder")
    # The bucket's first replies arrive together, so up to 4 batches of a round take no time.
    parser.add_argument("--batches", type=int, default=96, help="batches per round of the folder")
    parser.add_argument("--epochs", type=int, default=3, help="consecutive epochs in windows")
    parser.add_argument("--samples", type=int, default=8192, help="samples in the shards")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--obstore", action="store_true", help="compare obstore, if installed")
    parser.add_argument("--against", type=Path, help="compare the server of this built checkout")
    options = parser.parse_args()
    photos = sorted(p for p in options.photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    cores = sorted(os.sched_getaffinity(0))
    if not (photos and options.rclone and len(cores) > 1):
        parser.error("this needs JPEGs in PHOTOS, rclone, and two cores")
    writers = {} if options.only == "folder" else {"tar": write_tar, "tfrecord": write_tfrecord}
    with contextlib.ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number, photo in zip(range(COUNT), itertools.cycle(photos)):
            (folder := work / "store/photos" / str(number % 8)).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(photo, folder / f"{number}.jpg")
        samples = list(itertools.islice(itertools.cycle(photos), options.samples))
        for (kind, write), shard in itertools.product(writers.items(), range(SHARDS)):
            (folder := work / "store/shards" / kind).mkdir(parents=True, exist_ok=True)
            write(folder / f"{shard:02}.{kind}", samples[shard::SHARDS])
        os.sched_setaffinity(0, {cores[-1]})
        isolate_aws_settings(stack.enter_context(distant_store(options.rclone, work / "store")))
        os.sched_setaffinity(0, {cores[0]})
        flags = "--root", "s3://photos", "--root", "s3://shards", "--disk-cache", "0"
        servers = {}
        for name, prelude in server_preludes(options.obstore, options.against).items():
            servers[name] = Server(work, "tcp://127.0.0.1:*", *flags, prelude=prelude)
            stack.callback(servers[name].close)
        passed = options.only == "shards" or compare_folders(
            servers, work / "store/photos", options.rounds, options.batches
        )
        for kind in writers:
            folder = work / "store/shards" / kind
            passed &= compare_shards(
                servers["bucket"], folder, len(samples), options.window, options.epochs
            )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
