"""Each test fails if PyTorch or Lightning changes a private API that Feedline uses."""

import lightning
import pytest
import torch
from torch import distributed

from feedline._distributed.stores import _default_torch_store
from feedline.torch.lightning import _flatten, _restart_data_fetcher


def test_the_process_groups_store_is_reachable():
    store = distributed.HashStore()
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert not _default_torch_store().check(["key"])
        _default_torch_store().set("key", b"value")
        assert _default_torch_store().check(["key"])
        assert _default_torch_store().get("key") == b"value"
    finally:
        distributed.destroy_process_group()


def test_nested_loaders_are_flattened():
    assert _flatten({"a": 1, "b": [2, (3,)]}) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightnings_data_fetcher_can_be_restarted(tmp_path):
    class Batches:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter([torch.ones(1)] * 2)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def on_train_start(self):
            before = batches.passes
            _restart_data_fetcher(self.trainer)
            restarts.append(batches.passes - before)

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    batches, restarts = Batches(), []
    options = {"accelerator": "cpu", "max_epochs": 1, "default_root_dir": tmp_path}
    lightning.Trainer(barebones=True, **options).fit(Model(), batches)
    assert restarts == [1]
