"""Exact resuming under PyTorch Lightning."""

from typing import Any

from lightning.pytorch import Callback

from feedline.torch._data_loader import DataLoader
from feedline.torch._loader import Loader
from feedline_protocol.errors import StateError

__all__ = ["LoaderCheckpoint"]


class LoaderCheckpoint(Callback):  # type: ignore[misc]
    """A callback that makes checkpoints resume with the batch after the last batch trained on.

    Without it, Lightning saves a state that includes batches it has fetched but not trained on,
    and does not load that state if the script reads `estimated_stepping_batches`.
    """

    def __init__(self) -> None:
        self._loaders: list[Loader] = []
        self._saved: list[dict[str, Any]] | None = None
        self._mid_epoch = False

    def state_dict(self) -> dict[str, Any]:
        """The training loaders' states. Lightning stores them in its checkpoint."""
        states = self._saved or [loader.state_dict() for loader in self._loaders]
        return {"loaders": states, "mid_epoch": self._mid_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the saved states, which `on_train_start` loads into the loaders."""
        self._saved, self._mid_epoch = state_dict["loaders"], state_dict["mid_epoch"]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._loaders = _training_loaders(trainer)
        saved, self._saved = self._saved, None
        if saved:
            if len(saved) != len(self._loaders):
                raise StateError(
                    f"The checkpoint has {len(saved)} training loader(s), and this run has "
                    f"{len(self._loaders)}. Resume with the same loaders."
                )
            for loader, state in zip(self._loaders, saved, strict=True):
                loader.load_state_dict(state)
                # If max_steps stopped the saved run in mid-epoch, Lightning resumes by calling
                # set_epoch() with the next epoch. Ignore that call, or the rest of the saved epoch
                # would be skipped.
                loader._ignore_set_epoch = self._mid_epoch and trainer.fit_loop.restarting
            if _fetches_ahead(trainer):
                # Lightning may have prefetched a batch before the state was loaded.
                _restart_data_fetcher(trainer)
        self._join(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._join(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            # Each epoch has a new iterator. Count from its start, because batches that were read
            # ahead from the previous iterator were never trained on.
            for loader in self._loaders:
                loader._training.join()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._mid_epoch = not trainer.is_last_batch and batch_idx + 1 < trainer.num_training_batches
        for loader in self._loaders:
            loader._training.count(1)
            loader._ignore_set_epoch = False

    def on_train_end(self, trainer: Any, module: Any) -> None:
        for loader in self._loaders:
            loader._training.stop()
            loader._ignore_set_epoch = False

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def _join(self, trainer: Any) -> None:
        """Start counting trained steps on each loader that is not counting them yet."""
        # Look the loaders up again, because reload_dataloaders_every_n_epochs makes Lightning
        # replace them.
        self._loaders = _training_loaders(trainer)
        for loader in self._loaders:
            if not loader._training.is_active:
                loader._training.join()


def _training_loaders(trainer: Any) -> list[Loader]:
    found = _flatten(trainer.train_dataloader)
    found = [each._backend() if isinstance(each, DataLoader) else each for each in found]
    return [loader for loader in found if isinstance(loader, Loader)]


def _fetches_ahead(trainer: Any) -> bool:
    """If a loader has no length, Lightning prefetches one batch to detect the epoch's end."""
    try:
        for loader in _flatten(trainer.train_dataloader):
            len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False


def _flatten(loaders: Any) -> list[Any]:
    """The loaders in a nested collection. Uses a private PyTorch API."""
    from torch.utils._pytree import tree_leaves

    return tree_leaves(loaders)


def _restart_data_fetcher(trainer: Any) -> None:
    """Make Lightning discard its prefetched batch and fetch again. Uses a private Lightning API."""
    iter(trainer.fit_loop._data_fetcher)
