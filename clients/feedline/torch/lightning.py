"""Feedline under PyTorch Lightning."""

from typing import Any

from lightning.pytorch import Callback
from torch.utils._pytree import tree_leaves

from feedline.torch._loader import Loader
from feedline_protocol.errors import StateError

__all__ = ["LoaderCheckpoint"]


class LoaderCheckpoint(Callback):  # type: ignore[misc]
    """Makes checkpoints resume with the batch after the last one trained.

    By itself, Lightning saves a loader's state with the batches that it has fetched but not
    trained on, and does not load that state if `estimated_stepping_batches` was asked for.
    """

    def __init__(self) -> None:
        self._loaders: list[Loader] = []
        self._saved: list[dict[str, Any]] | None = None
        self._mid_epoch = False

    def state_dict(self) -> dict[str, Any]:
        states = self._saved or [loader.state_dict() for loader in self._loaders]
        return {"loaders": states, "mid_epoch": self._mid_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved, self._mid_epoch = state_dict["loaders"], state_dict["mid_epoch"]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._loaders = _training_loaders(trainer)
        saved, self._saved = self._saved, None
        if saved:
            if len(saved) != len(self._loaders):
                raise StateError(
                    f"The checkpoint is of {len(saved)} training loader(s), and this run has "
                    f"{len(self._loaders)}. Train on the same loaders."
                )
            for loader, state in zip(self._loaders, saved, strict=True):
                loader.load_state_dict(state)
                # After max_steps, Lightning counts the rest of an epoch as the next epoch.
                loader._keeps_place = self._mid_epoch and trainer.fit_loop.restarting
            if _fetches_ahead(trainer):
                # The batch in Lightning's hand may be from before the state was loaded.
                iter(trainer.fit_loop._data_fetcher)
        self._mark_trained(_fetches_ahead(trainer))

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # The loaders are new after reload_dataloaders_every_n_epochs.
        self._loaders = _training_loaders(trainer)
        self._mid_epoch = not trainer.is_last_batch and batch_idx + 1 < trainer.num_training_batches
        self._mark_trained(_fetches_ahead(trainer) and not trainer.is_last_batch)
        for loader in self._loaders:
            loader._keeps_place = False

    def on_train_end(self, trainer: Any, module: Any) -> None:
        for loader in self._loaders:
            if loader.trained_steps not in (None, loader.steps):
                loader.rewind(loader.trained_steps or 0)
            loader.trained_steps, loader._keeps_place = None, False

    def _mark_trained(self, one_ahead: bool) -> None:
        for loader in self._loaders:
            loader.trained_steps = max(0, loader.steps - one_ahead)


def _training_loaders(trainer: Any) -> list[Loader]:
    return [each for each in tree_leaves(trainer.train_dataloader) if isinstance(each, Loader)]


def _fetches_ahead(trainer: Any) -> bool:
    """Without a length, Lightning holds one batch in hand to see the end coming."""
    try:
        for loader in tree_leaves(trainer.train_dataloader):
            len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False
