"""The order of the uploader's CUDA calls, against a fake. These tests show nothing about a GPU."""

import ctypes
import gc
import os
import threading
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from feedline import FeedlineWarning, presets
from feedline.torch import Loader, _upload
from support.batches import fingerprints
from support.servers import Server

IMAGE_BYTES = 4 * 3 * 96 * 96
UUID = "01234567-89ab-cdef-0123-456789abcdef"


def is_mapped(address):
    with open("/proc/self/maps") as maps:
        return any(line.startswith(f"{address:x}-") and "memfd:feedline" in line for line in maps)


class FakeCuda:
    """Stands in for the runtime, its streams and its events. "GPU" tensors are on the CPU."""

    def __init__(self):
        self.registered, self.registrations = {}, []
        self.allowed_registrations = 1000
        self.failed_threads = []
        self.staged_bytes = []
        self.running_copies = []
        self.faults = []
        self.is_started = False

    def start(self, result):
        self.is_started = True
        return result

    def cudaHostRegister(self, address, size, flags):
        if len(self.registrations) >= self.allowed_registrations:
            self.failed_threads.append(threading.current_thread())
            return 2
        if address in self.registered:
            self.faults.append("registered twice")
        self.registered[address] = size
        self.registrations.append(address)
        return 0

    def cudaHostUnregister(self, address):
        if self.running_copies or not is_mapped(address):
            self.faults.append("unregistered during a copy, or after unmapping")
        del self.registered[address]
        return 0

    def check_error(self, status):
        if status:
            raise RuntimeError(f"out of memory ({status})")

    def pin_memory(self, tensor):
        address = tensor.data_ptr()
        if any(0 <= address - start < size for start, size in self.registered.items()):
            return tensor
        self.staged_bytes.append(tensor.nbytes)
        return tensor.clone()

    def copy_to_gpu(self, tensor):
        if threading.current_thread() in self.failed_threads:
            self.faults.append("used a thread that has a pending error")
        # Like a real copy, this keeps no reference to its source.
        if (address := tensor.data_ptr()) in self.registered:
            self.running_copies.append((address, ctypes.string_at(address, tensor.nbytes)))
        return tensor.clone()

    def event(self, blocking=False):
        recorded = []

        def synchronize():
            for copy in recorded:
                address, source = copy
                if ctypes.string_at(address, len(source)) != source:
                    self.faults.append("a slot changed during its copy")
                self.running_copies.remove(copy)

        def record(stream):
            recorded.extend(self.running_copies)

        return SimpleNamespace(record=record, synchronize=synchronize)


@pytest.fixture
def cuda(monkeypatch):
    fake, to, upload = FakeCuda(), torch.Tensor.to, _upload.Uploader.__call__
    stream = SimpleNamespace(record_event=fake.event, wait_event=lambda event: None)
    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: fake.is_started,
        "current_device": lambda: fake.start(0),
        "get_device_properties": lambda device: fake.start(SimpleNamespace(uuid=UUID)),
        "device": nullcontext,
        "stream": nullcontext,
        "Stream": lambda device: stream,
        "current_stream": lambda device: stream,
        "Event": fake.event,
        "cudart": lambda: fake,
        "check_error": fake.check_error,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)

    def fake_to(tensor, target, non_blocking=False):
        if not isinstance(target, torch.device):
            return to(tensor, target)
        if not non_blocking:
            fake.faults.append("a blocking copy")
        return fake.copy_to_gpu(tensor)

    def checked_upload(*arguments):
        try:
            return upload(*arguments)
        finally:
            if fake.running_copies:
                fake.faults.append("a slot may be released during its copy")

    monkeypatch.setattr(torch.Tensor, "to", fake_to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: fake.pin_memory(tensor))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(_upload.Uploader, "__call__", checked_upload)
    yield fake
    gc.collect()
    assert (fake.faults, fake.registered) == ([], {})


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=4, size=96, erase=0.5, mixup=0.2)


def test_each_slot_is_pinned_once_and_read_in_place(cuda, recipe, server):
    with Loader(recipe, server, repeat=8) as loader:
        expected = fingerprints(loader)
    with Loader(recipe, server, repeat=8, prefetch=2, device="cuda") as loader:
        assert fingerprints(loader) == expected
        assert 0 < len(cuda.registered) == len(cuda.registrations) < 24
        assert max(cuda.staged_bytes) < IMAGE_BYTES
    assert not cuda.registered
    assert not any(map(is_mapped, cuda.registrations))


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_failure_to_pin_gives_one_warning_and_the_same_batches(cuda, recipe, server, allowed):
    cuda.allowed_registrations = allowed
    expected = fingerprints(Loader(recipe, server, repeat=2))
    with (
        Loader(recipe, server, repeat=2, device="cuda") as loader,
        pytest.warns(FeedlineWarning, match="cannot pin.*out of memory") as caught,
    ):
        assert fingerprints(loader) == expected
    assert (len(caught), len(cuda.failed_threads)) == (1, 1)
    assert IMAGE_BYTES in cuda.staged_bytes


@pytest.mark.parametrize("option", ["transform", "collate_fn"])
def test_user_code_gets_no_pinned_slots(cuda, recipe, server, option):
    # Its own non-blocking copy from a pinned slot could still be running when the slot is reused.
    with Loader(recipe, server, device="cuda", **{option: lambda batch: batch}) as loader:
        assert len(list(loader)) == 6
    assert not cuda.registrations


def test_the_slots_of_a_lost_server_are_unpinned(cuda, recipe):
    with Server("/") as running, Loader(recipe, running.address, device="cuda") as loader:
        loader.peek()
        (old,) = cuda.registered
        running.kill()
        running.start()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FeedlineWarning)
            loader.peek()
        assert old not in cuda.registered
        assert not is_mapped(old)


def test_an_error_while_finishing_still_waits_for_the_copy(cuda, recipe, server, monkeypatch):
    def run_out_of_memory(images, move):
        assert cuda.running_copies
        raise torch.OutOfMemoryError

    monkeypatch.setattr(_upload, "finish", run_out_of_memory)
    with Loader(recipe, server, device="cuda") as loader, pytest.raises(torch.OutOfMemoryError):
        loader.peek()


def test_a_forked_child_leaves_the_parents_slots_pinned(cuda, recipe, server):
    with Loader(recipe, server, device="cuda") as loader:
        loader.peek()
        pinned = loader._start().collate.upload._pinned
        if (child := os.fork()) == 0:
            try:
                pinned.close()
            finally:
                os._exit(len(cuda.registered))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_the_loader_names_the_gpu_that_it_uploads_to(cuda, recipe):
    uuids = [Loader(recipe, device=device)._gpu_uuid() for device in ("cuda:1", "cpu", None)]
    assert uuids == [UUID, None, None]


def test_reading_the_classes_leaves_cuda_unstarted(cuda, recipe, server):
    # The script may yet fork, or call torch.cuda.set_device().
    with Loader(recipe, server, device="cuda") as loader:
        assert loader.num_classes == 3
        assert loader.dataset[0]["image"].is_cpu
    assert not cuda.is_started


def test_a_loop_prefers_the_server_on_the_current_gpu(cuda, recipe, server):
    with Loader(recipe, server, device="cuda") as loader:
        loader.peek()
        assert loader._connect()._preferred_gpu == UUID
