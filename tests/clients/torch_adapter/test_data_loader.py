"""`feedline.torch.DataLoader` gives what PyTorch's DataLoader gives."""

import collections
import copy
import dataclasses
import json
import os
import random
import signal
import warnings

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils import data
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder

import feedline
from feedline.torch import DataLoader
from support import settings
from support.datasets import Samples
from support.nested import assert_same
from support.servers import eventually, is_running

Pair = collections.namedtuple("Pair", "left right")
IDS = list(range(12))
TO_TENSOR = transforms.Compose([transforms.CenterCrop(16), transforms.PILToTensor()])


@pytest.fixture(scope="module", autouse=True)
def private_server():
    """An open loader, so that all tests share one private server."""
    with DataLoader(IDS, server_options={"device": "cpu", "code_workers": 2}) as loader:
        loader.peek()
        yield


def rich_sample(index):
    numbers = [index, index / 3, index > 2, np.float16(index), np.arange(3, dtype=np.uint8)]
    tensors = Pair(torch.full((2, 2), index), torch.tensor(index, dtype=torch.bfloat16))
    image = tv_tensors.Image(torch.zeros(3, 2, 2))
    return {"numbers": numbers, "pair": tensors, "text": (str(index), b"x"), 3: [1, 2], "i": image}


def varying_sample(index):
    boxes = tv_tensors.BoundingBoxes(torch.ones(index, 4), format="XYWH", canvas_size=(8, 9))
    return Image.new("L", (index + 1, 2), index), {"boxes": boxes, "crowd": None}


def random_sample(index):
    return index, random.random(), np.random.rand(2), torch.rand(2)


def rows(batches):
    """Each sample as a tuple of the bytes of its values."""
    return [
        tuple(column[row].numpy().tobytes() for column in batch)
        for batch in batches
        for row in range(len(batch[0]))
    ]


def ids(batches):
    return torch.cat(list(batches)).tolist()


def assert_like_pytorch(dataset, **options):
    with DataLoader(dataset, **options) as ours:
        theirs = data.DataLoader(dataset, **options)
        assert_same(list(ours), list(theirs))
        assert len(ours) == len(iter(ours)) == len(theirs)
        for name in ("dataset", "batch_size", "drop_last", "collate_fn", "num_workers"):
            assert getattr(ours, name) is getattr(theirs, name)
        assert type(ours.sampler) is type(theirs.sampler)
        return ours.describe()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 40, "drop_last": True},
        {"batch_size": None},
        {"batch_size": None, "sampler": [3, 1], "collate_fn": list},
        {"batch_size": 3, "sampler": [9, 9, 0, 4]},
        {"batch_sampler": [[1], [5, 2]]},
        {"batch_size": 4, "collate_fn": tuple},
    ],
    ids=str,
)
def test_structures_and_types_are_pytorchs(options):
    assert "worker processes" in assert_like_pytorch(Samples(rich_sample), **options)


def test_a_collate_fn_gets_images_and_boxes_of_varying_sizes():
    options = {"batch_size": 5, "collate_fn": lambda samples: tuple(zip(*samples, strict=True))}
    assert_like_pytorch(Samples(varying_sample), **options)
    boxes = DataLoader(Samples(varying_sample), **options).peek()[1][2]["boxes"]
    assert (boxes.format.value, boxes.canvas_size) == ("XYWH", (8, 9))


def test_dataclasses_and_dict_classes_are_the_scripts_own():
    @dataclasses.dataclass(frozen=True)
    class Example:
        size: int

        def __post_init__(self):
            vars(self).update(size=self.size + 1, tokens=[7] * self.size)

    class Attributes(collections.UserDict):
        pass

    options = {"batch_size": 4, "collate_fn": lambda samples: [(e, e.tokens) for e in samples]}
    assert_like_pytorch(Samples(Example), **options)
    assert_like_pytorch(
        Samples(lambda n: Attributes(n=collections.defaultdict(int, a=n))), batch_size=1
    )
    source = feedline.sources.Dataset(Samples(Example))
    recipe = feedline.Recipe(source, [feedline.Field("size")], batch_size=3)
    assert feedline.Loader(recipe).peek()["size"].tolist() == [1, 2, 3]


def test_a_getitems_that_is_not_called_gives_a_warning():
    class Batched(Samples):
        def __getitems__(self, indices):
            return torch.tensor(indices)

    with pytest.warns(feedline.FeedlineWarning, match="Batched.__getitems__ is not called"):
        DataLoader(data.Subset(Batched(int), [0])).describe()


def test_pytorchs_own_data_sets_work():
    tensors = data.TensorDataset(torch.rand(6, 3), torch.arange(6))
    assert_like_pytorch(data.Subset(tensors + tensors, [11, 0, 7]), batch_size=2)


def test_an_empty_data_set_gives_no_batch():
    assert list(DataLoader([], batch_size=2)) == []


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(IDS)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (Stream(), {}, feedline.RecipeError, "Stream is an IterableDataset. Use torch.utils"),
        ("photos", {}, feedline.RecipeError, "takes a data set object"),
        (IDS, {"shuffle": True, "sampler": IDS}, ValueError, "mutually exclusive"),
        (IDS, {"sampler": [(0, 1)]}, feedline.RecipeError, "one integer from 0 to 11"),
        (IDS, {"server": list}, feedline.AccessError, "Only a private server"),
        (Samples((n for n in IDS).send), {}, feedline.RecipeError, "Samples cannot be pickled"),
    ],
)
def test_what_cannot_be_done_is_refused(dataset, options, error, message):
    with pytest.raises(error, match=message):
        list(DataLoader(dataset, **options))


# Image folders.


class Renamed(ImageFolder):
    def find_classes(self, directory):
        classes, _ = super().find_classes(directory)
        return classes, {name: 7 - label for label, name in enumerate(classes)}


class WithIndex(ImageFolder):
    def __getitem__(self, index):
        return (*super().__getitem__(index), index)


def edited(root):
    folder = ImageFolder(root, TO_TENSOR)
    folder.samples = [(path, np.float32([label, 1])) for path, label in folder.samples[::-2]]
    return folder


def with_transform(*steps):
    return lambda root: ImageFolder(root, transforms.Compose([transforms.CenterCrop(16), *steps]))


NATIVE = "is read natively"
FOLDERS = {
    "plain": (lambda root: ImageFolder(root, TO_TENSOR), NATIVE),
    "subsets": (lambda root: data.Subset(data.Subset(edited(root), [5, 1, 1]), [2, 0]), NATIVE),
    "edited": (edited, NATIVE),
    "other classes": (lambda root: Renamed(root, TO_TENSOR), NATIVE),
    "target_transform": (lambda root: ImageFolder(root, TO_TENSOR, lambda n: {"n": -n}), NATIVE),
    "own function": (with_transform(transforms.PILToTensor(), lambda x: x[:2] / 2), NATIVE),
    "array": (with_transform(np.array), NATIVE),
    "two views": (with_transform(lambda x: [TO_TENSOR(x)] * 2), "of the type list"),
    "overridden": (lambda root: WithIndex(root, TO_TENSOR), "WithIndex overrides __getitem__"),
    "own loader": (
        lambda root: ImageFolder(root, TO_TENSOR, loader=lambda p: Image.open(p).convert("L")),
        "its own loader",
    ),
}


@pytest.fixture(scope="module")
def pngs(tmp_path_factory):
    """Lossless files, so that both decoders give the same pixels."""
    root = tmp_path_factory.mktemp("pngs")
    for number in range(12):
        (root / str(number % 3)).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (20, 22, 3), np.uint8)
        Image.fromarray(pixels).save(root / f"{number % 3}/{number}.png")
    return root


@pytest.mark.parametrize("name", FOLDERS)
def test_an_image_folder_is_native_where_that_changes_nothing(pngs, name, capsys, monkeypatch):
    make, way = FOLDERS[name]
    monkeypatch.chdir(pngs.parent)
    assert way in assert_like_pytorch(make(pngs.name), batch_size=5)
    assert capsys.readouterr().err.count(way) == 1


@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 5, "collate_fn": list}])
def test_native_samples_are_the_image_folders(pngs, options):
    assert NATIVE in assert_like_pytorch(ImageFolder(pngs, transforms.PILToTensor()), **options)


def test_an_image_folder_that_is_to_load_truncated_files_is_not_native(pngs, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert "LOAD_TRUNCATED_IMAGES is set" in DataLoader(ImageFolder(pngs, TO_TENSOR)).describe()


@pytest.mark.parametrize("name", ["plain", "overridden"])
def test_a_change_to_the_data_set_takes_effect_in_the_next_epoch(pngs, name):
    folder = FOLDERS[name][0](pngs)
    loader = DataLoader(folder, batch_size=12)
    assert [batch[0].shape for batch in loader] == [(12, 3, 16, 16)]
    folder.transform = transforms.PILToTensor()
    del folder.samples[10:]
    assert [batch[0].shape for batch in loader] == [(10, 3, 20, 22)]
    assert loader.epoch == 2


def test_the_workers_of_a_data_sets_earlier_versions_end():
    dataset = Samples(lambda index: os.getpid())
    loader, workers = DataLoader(dataset, 4), []
    for dataset.count in range(1, 5):
        workers += ids(loader)[:1]
    eventually(lambda: not any(map(is_running, workers[:2])))


def test_workers_have_the_settings_that_the_script_has_changed(pngs, monkeypatch):
    monkeypatch.setattr(settings.cfg, "size", 2)
    monkeypatch.setattr(settings.Config, "size", 3)
    monkeypatch.setattr(settings, "SCALE", 4)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 12345)
    assert_like_pytorch(settings.Configured(), batch_size=2)
    assert_like_pytorch(Samples(lambda index: settings.SCALE), batch_size=2)
    assert NATIVE in assert_like_pytorch(ImageFolder(pngs, settings.transform), batch_size=12)
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_pytorch(Samples(torch.ones, 1))
    finally:
        torch.set_default_dtype(torch.float32)


# Workers and randomness.


def test_worker_init_fn_runs_in_each_worker_without_changing_the_draws(pngs):
    def init(worker_id):
        data.get_worker_info().dataset.opened_in = os.getpid()
        np.random.seed(worker_id)

    class Opened(Samples):
        def __getitem__(self, index):
            assert self.opened_in == os.getpid()
            return self.make(index)

    options = {"batch_size": 4, "seed": 1, "num_workers": 2}
    found = rows(DataLoader(Opened(random_sample), worker_init_fn=init, **options))
    assert found == rows(DataLoader(Samples(random_sample), **options))
    with pytest.raises(feedline.SourceError, match="ZeroDivisionError"):
        list(DataLoader(IDS, worker_init_fn=lambda number: 1 / number, **options))
    with pytest.warns(feedline.FeedlineWarning, match="worker_init_fn is not called"):
        DataLoader(ImageFolder(pngs, TO_TENSOR), worker_init_fn=init, **options).peek()


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_pytorchs_seed_decides_the_order_and_the_draws(generator):
    def make():
        return DataLoader(Samples(random_sample), 4, shuffle=True, generator=generator)

    def epoch(loader, seed):
        (generator or torch).manual_seed(seed)
        return rows(loader)

    loader = make()
    first, second = epoch(loader, 1), rows(loader)
    assert first == epoch(make(), 1) == epoch(loader, 1)
    assert not set(first) & {*second, *epoch(make(), 2)}


def test_the_bytes_are_the_same_on_three_ranks_after_a_resume_and_with_killed_workers():
    def sample(index):
        return *random_sample(index), os.getpid()

    def make(**options):
        return DataLoader(Samples(sample, 96), shuffle=True, **{"seed": 5, **options})

    def two_epochs(loader):
        return rows(batch[:4] for _ in range(loader.epoch, 2) for batch in loader)

    whole = make(batch_size=6)
    expected = two_epochs(whole)
    assert len({value for row in expected for value in row[1:]}) == 3 * 2 * 96

    ranks = [two_epochs(make(batch_size=2, rank=rank, world_size=3)) for rank in range(3)]
    assert [
        row for at in range(0, 64, 2) for each in ranks for row in each[at : at + 2]
    ] == expected

    stopped = make(batch_size=6)
    before = rows(batch[:4] for _, batch in zip(range(5), stopped, strict=False))
    resumed = make(batch_size=4, seed=None)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert before + two_epochs(resumed) == expected

    batches, killed, chance = [], set(), random.Random(0)
    loader = make(batch_size=6)
    for batch in (batch for _ in range(2) for batch in loader):
        batches.append(batch[:4])
        running = {child.pid for child in psutil.Process().children(recursive=True)}
        if (pid := int(batch[4][0])) in running - killed and chance.random() < 0.6:
            killed.add(pid)
            os.kill(pid, signal.SIGKILL)
    assert len(killed) >= 2
    assert rows(batches) == expected


# Samplers and ranks.


def test_nothing_is_sharded_under_a_launcher_unless_ranks_are_given(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "3", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert ids(DataLoader(IDS, 2)) == IDS
    sharded = DataLoader(IDS, 2, world_size=3)
    assert (len(sharded), ids(sharded)) == (2, [2, 3, 8, 9])
    with pytest.warns(feedline.FeedlineWarning, match="do not shard a sampler"):
        assert ids(DataLoader(IDS, 2, sampler=IDS, world_size=3)) == IDS


@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 3}])
def test_a_distributed_sampler_alone_shards_and_only_the_script_sets_its_epoch(ranks):
    sampler = data.DistributedSampler(IDS, 3, 1)
    loader = DataLoader(IDS, 3, sampler=sampler, **ranks)
    orders = [ids(loader), ids(loader)]
    loader.sampler.set_epoch(4)
    assert ids(loader) == list(sampler) != orders[0]
    sampler.set_epoch(0)
    assert orders == [list(sampler)] * 2


def test_changes_to_the_default_batch_sampler_take_effect():
    def run(loader):
        for name, value in {"batch_size": 5, "drop_last": True, "sampler": IDS[::-2]}.items():
            setattr(loader.batch_sampler, name, value)
            yield len(loader), list(loader)

    loader = DataLoader(IDS, 2)
    assert_same(list(run(loader)), list(run(data.DataLoader(IDS, 2))))
    assert loader.epoch == 3


def test_a_distributed_sampler_gives_the_same_draws_at_any_world_size():
    def epoch(rank, world_size):
        sampler = data.DistributedSampler(IDS, world_size, rank)
        return rows(DataLoader(Samples(random_sample, 12), 2, sampler=sampler, seed=0))

    assert {row for rank in range(3) for row in epoch(rank, 3)} == set(epoch(0, 1))


SAMPLERS = {
    "global generator": lambda: data.WeightedRandomSampler([1.0] * 12, 12),
    "own generator": lambda: data.RandomSampler(IDS, generator=torch.Generator().manual_seed(3)),
    "distributed": lambda: data.DistributedSampler(IDS, 1, 0),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_pytorchs_order_and_resumes_inside_an_epoch(name):
    def start_second_epoch(kind):
        torch.manual_seed(0)
        loader = kind(IDS, 2, sampler=SAMPLERS[name]())
        list(loader)
        getattr(loader.sampler, "set_epoch", int)(1)
        return loader, iter(loader)

    expected = ids(start_second_epoch(data.DataLoader)[1])
    stopped, batches = start_second_epoch(DataLoader)
    before = ids([next(batches), next(batches)])
    resumed = DataLoader(IDS, 2, sampler=SAMPLERS[name]())
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert before + ids(resumed) == expected


def test_a_resume_warns_if_the_samplers_order_has_changed():
    stopped = DataLoader(IDS, 2, sampler=IDS)
    next(iter(stopped))
    resumed = DataLoader(IDS, 2, sampler=IDS[::-1])
    resumed.load_state_dict(stopped.state_dict())
    with pytest.warns(feedline.FeedlineWarning, match="may miss or repeat samples"):
        list(resumed)


def test_a_copy_goes_on_from_the_same_epoch():
    loader = DataLoader(IDS, 4, shuffle=True, seed=0)
    list(loader)
    assert ids(copy.deepcopy(loader)) == ids(loader)


# Trainers.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_resumes_predicts_and_can_swap_the_sampler(tmp_path):
    import lightning
    from lightning.pytorch.utilities.data import _update_dataloader

    from feedline.torch.lightning import LoaderCheckpoint

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, batch):
            return batch

        def training_step(self, batch):
            seen.extend(batch.tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer(**options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return lightning.Trainer(
            accelerator="cpu", callbacks=[LoaderCheckpoint()], **quiet, **options
        )

    (stopped := trainer(max_steps=2)).fit(Model(), DataLoader(IDS, 4, shuffle=True))
    stopped.save_checkpoint(tmp_path / "run.ckpt")
    trainer(max_steps=3).fit(Model(), DataLoader(IDS, 4, True), ckpt_path=tmp_path / "run.ckpt")
    assert sorted(seen) == IDS
    assert ids(trainer().predict(Model(), DataLoader(IDS, 5))) == IDS

    # This is how Lightning shards a loader on several devices.
    sampler = data.DistributedSampler(IDS, 2, 1)
    sharded = _update_dataloader(DataLoader(IDS, 4, shuffle=True, seed=9), sampler)
    assert (type(sharded), sharded.seed, ids(sharded)) == (DataLoader, 9, list(sampler))


def prepared(rank=0, world_size=1, **options):
    """What `Accelerator.prepare` does to a loader on one of several ranks."""
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(Samples(random_sample, 20), 3, shuffle=True, seed=1)
    result = prepare_data_loader(loader, None, world_size, rank, data_seed=7, **options)
    result.original = loader  # A script may keep it, and it shares its sampler with the result.
    return result


@pytest.mark.slow
def test_accelerate_keeps_feedline_and_leaves_pytorchs_loaders_alone():
    from accelerate import Accelerator

    accelerator, pids = Accelerator(cpu=True), Samples(lambda index: os.getpid())
    ours, theirs = accelerator.prepare(DataLoader(pids, 4), data.DataLoader(pids, 4))
    assert [accelerator.gradient_state.end_of_dataloader for _ in ours] == [False, False, True]
    assert os.getpid() not in ids(ours)
    assert set(ids(theirs)) == {os.getpid()}


@pytest.mark.slow
def test_accelerate_shards_once_and_each_rank_has_its_own_draws():
    found = []
    for rank in range(2):
        torch.manual_seed(0)
        found += rows(prepared(rank, 2, even_batches=False))
    assert len(found) == len({row[0] for row in found}) == len({row[1] for row in found}) == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Samples(random_sample, 20), 3, shuffle=True, seed=1),
        lambda: prepared(use_seedable_sampler=True),
        lambda: prepared(1, 2, use_seedable_sampler=True),
    ],
    ids=["unprepared", "one rank", "two ranks"],
)
def test_accelerate_resumes_exactly_by_skipping_or_from_a_state(make):
    from accelerate import skip_first_batches

    whole = make()
    first, second = list(whole), list(whole)

    loader = make()
    skipping = skip_first_batches(loader, 2)
    assert (len(skipping), rows(skipping)) == (len(first) - 2, rows(first[2:]))
    assert loader.stats()["batches"] == len(first) - 2
    loader.set_epoch(1)
    batches = iter(loader)
    assert rows([next(batches), next(batches)]) == rows(second[:2])

    resumed = make()
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert rows(resumed) == rows(second[2:])
    assert list(skip_first_batches(make(), len(first))) == []
