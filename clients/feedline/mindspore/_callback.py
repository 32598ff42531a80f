"""The loader's state, counted in the steps that `Model.train` has made."""

from collections.abc import Mapping
from typing import Any

from mindspore.dataset.engine import datasets
from mindspore.train import Callback

from feedline.mindspore._dataset import FeedlineDataset
from feedline_protocol.errors import StateError

_BATCH_FOR_BATCH = (
    datasets.MapDataset,
    datasets.ProjectDataset,
    datasets.RenameDataset,
    datasets.RepeatDataset,
)


class LoaderState(Callback):  # type: ignore[misc]
    """Takes a Feedline data set, or one made from it that keeps its batches, as `map` does.

    When training ends it gives back what MindSpore read ahead, so the next run goes on from there.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = _source_of(dataset)
        self._run: Any = None
        self._depth = self._first_step = self._finished = self._begun = 0
        self._earlier_outputs: Any = None

    def state_dict(self) -> dict[str, Any]:
        """The place after the steps trained, wherever this is in the list of callbacks."""
        return self._dataset.state_dict(None if self._run is None else self._steps_trained())

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        self._dataset.load_state_dict(state, strict=strict)
        self._run = None

    def __enter__(self) -> "LoaderState":
        # By on_train_begin the pipeline is reading already. Model.fit enters again to evaluate.
        if not self._depth:
            loader = self._dataset.loader
            with loader.lock():
                loader.generation += 1
                self._run, self._first_step = None, loader.steps
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1

    def on_train_begin(self, run_context: Any) -> None:
        run = run_context.original_args()
        if _source_of(run.train_dataset).loader is not self._dataset.loader:
            raise StateError("This LoaderState is another data set's. Give it the one trained on.")
        self._run = run
        self._finished = self._begun = 0

    def on_train_step_begin(self, run_context: Any) -> None:
        self._begun, self._earlier_outputs = self._run.cur_step_num, self._run.get("net_outputs")

    def on_train_step_end(self, run_context: Any) -> None:
        self._finished = self._begun

    def on_train_end(self, run_context: Any) -> None:
        loader = self._dataset.loader
        with loader.lock():
            loader.rewind(self._steps_trained())
            loader.generation += 1
            self._run = None

    def _steps_trained(self) -> int:
        # New outputs show that a step is done before its end has been announced to this callback.
        is_done = self._run.get("net_outputs") is not self._earlier_outputs
        return self._first_step + (self._begun if is_done else self._finished)


def _source_of(dataset: Any) -> FeedlineDataset:
    while isinstance(dataset, _BATCH_FOR_BATCH):
        (dataset,) = dataset.children
    if not isinstance(dataset, FeedlineDataset):
        raise StateError(
            f"LoaderState cannot count a loader's batches through a {type(dataset).__name__}. Use "
            "feedline.mindspore.dataset() with nothing after it but map, project, rename or repeat."
        )
    return dataset
