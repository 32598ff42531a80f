"""Hugging Face's Trainer, fed by Feedline."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import find_batch_size, gather_object, recursively_apply
from transformers.trainer import TRAINER_STATE_NAME

from feedline._batch.batch import Batch
from feedline._warnings import warn
from feedline.torch._loader import Loader
from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import Recipe

__all__ = ["Trainer"]

_STATE_KEY = "feedline.Loader"
# If a batch has both a label and a mask, the later entry wins.
_MODEL_ARGUMENTS = {"image": "pixel_values", "label": "labels", "mask": "labels"}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose data sets may be recipes or `feedline.torch.Loader`s.

    The fields `image` and `label` become the model's `pixel_values` and `labels`. Checkpoints hold
    the loader's state, and evaluation counts every sample once on any number of ranks.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        self._loaders: dict[int, tuple[Recipe, Loader]] = {}
        self._resumed_step: int | None = None
        """The checkpoint's `global_step`, if the loader has loaded that checkpoint's state."""
        self._given_collator = data_collator
        is_recipe = isinstance(train_dataset, Recipe)
        train_dataset = Loader(train_dataset) if is_recipe else train_dataset
        super().__init__(model, args, data_collator, train_dataset, *arguments, **options)
        if is_recipe:
            self._check_ranks_differ(train_dataset)
        if isinstance(train_dataset, Loader):
            if train_dataset.repeat != 1:
                raise RecipeError(
                    f"Trainer counts the epochs itself, so remove repeat={train_dataset.repeat} "
                    "from the loader. Set num_train_epochs or max_steps instead."
                )
            self._use_batch_size(train_dataset, "per_device_train_batch_size")
            self._train_batch_size = self.args.train_batch_size

    def get_train_dataloader(self) -> Any:
        is_loader = isinstance(self.train_dataset, Loader)
        return self.train_dataset if is_loader else super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._resumed_step is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Correct the run's length if the checkpoint's steps were of another global batch size."""
        values = super().set_initial_training_values(args, dataloader)
        epochs, steps_per_epoch, *others, max_steps = values
        if self._resumed_step is not None and (done := self._steps_done_in_epoch()) is not None:
            extra = self._resumed_step - (dataloader.epoch * steps_per_epoch + done)
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - extra) / steps_per_epoch)
            else:
                max_steps += extra
        return epochs, steps_per_epoch, *others, max_steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            epoch_iterator = map(self._to_inputs, epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *arguments)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._evaluation_batches(data) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_bucketed = isinstance(test_dataset, Recipe) and test_dataset.has_bucketed_batches
        if is_bucketed and test_dataset.batch_size > 1:
            raise RecipeError(
                "AspectBuckets regroups the samples, so the predictions would not be in the "
                "source's order. Pass recipe.replace(batch_size=1) to predict(), or use evaluate()."
            )
        return self._evaluation_batches(test_dataset) or super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        usual = self.gather_function, self.args.average_tokens_across_devices  # type: ignore[has-type]
        if isinstance(dataloader, _EvaluationBatches):
            # `gather` weights each rank's loss by its samples, so the loss must be the rank's own.
            self.gather_function, self.args.average_tokens_across_devices = dataloader.gather, False
        try:
            return super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.gather_function, self.args.average_tokens_across_devices = usual

    # The next four methods override private ones, because a callback cannot choose the epoch.

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if isinstance(self.train_dataset, Loader):
            self.state.stateful_callbacks[_STATE_KEY] = self.train_dataset.state_dict()
        super()._save_checkpoint(*arguments, **options)

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        self._resumed_step, folder = None, options["resume_from_checkpoint"]
        resumes = isinstance(self.train_dataset, Loader) and not self.args.ignore_data_skip
        if resumes and folder and (file := Path(folder, TRAINER_STATE_NAME)).is_file():
            saved = transformers.TrainerState.load_from_json(str(file))
            if state := saved.stateful_callbacks.get(_STATE_KEY):
                self.train_dataset.load_state_dict(state)
                self._resumed_step = saved.global_step
        return super()._inner_training_loop(*arguments, **options)

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(_STATE_KEY, None)  # Trainer would warn about this key.
        super()._load_callback_state()

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """The epoch to start in, and how many of its batches count as done."""
        start = super()._init_training_state(*arguments, **options)
        if self._resumed_step is None or (done := self._steps_done_in_epoch()) is None:
            return start
        # Trainer derives both from its step count, which is wrong on another number of ranks.
        return self.train_dataset.epoch, done * self.args.gradient_accumulation_steps

    def _steps_done_in_epoch(self) -> int | None:
        """An epoch's optimizer steps minus those that are left. None if it has no length."""
        loader, group = self.train_dataset, self.args.gradient_accumulation_steps
        if (left := loader.upcoming_steps) is None:
            return None
        return max(0, math.ceil(len(loader) / group) - math.ceil(left / group))

    def _evaluation_batches(self, data: Any) -> "_EvaluationBatches | None":
        if isinstance(data, Recipe):
            # Keep the loader, so that the next evaluation need not open the data again.
            if id(data) not in self._loaders:
                loader = Loader(_in_source_order(data))
                self._loaders[id(data)] = data, loader
            _, data = self._loaders[id(data)]
        if not isinstance(data, Loader):
            return None
        self._check_ranks_differ(data)
        hides_mask = data.output or data.collate_fn or data.transform
        allowed = ("partial", "wrap") if hides_mask else ("partial", "wrap", "pad")
        if data.recipe.last_batch not in allowed or data.repeat != 1 or not data.batch_size:
            raise RecipeError(
                "This evaluation loader would not count each sample once. Pass its recipe instead, "
                'or give it a batch_size, last_batch="partial" and repeat=1.'
            )
        self._use_batch_size(data, "per_device_eval_batch_size")
        return _EvaluationBatches(data, self)

    def _check_ranks_differ(self, loader: Loader) -> None:
        groups = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        if groups > 1 or loader.world_size != self.args.world_size:
            raise RecipeError(
                f"Some of the {self.args.world_size} ranks must get the same batches, or would get "
                "them from this loader. For such training, pass a Loader with process_group=. "
                "Evaluation needs a loader that is sharded over all ranks."
            )

    def _use_batch_size(self, loader: Loader, option: str) -> None:
        """Trainer reads the batch size from its arguments, for its logs and for DeepSpeed."""
        size, given = loader.batch_size, getattr(self.args, option)
        if size is None:
            return
        if given not in (size, getattr(transformers.TrainingArguments, option)):
            warn(f"The recipe's batch_size={size} is used instead of {option}={given}.")
        setattr(self.args, option, size)

    def _to_inputs(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise RecipeError(
                f"Trainer needs each batch as a mapping, but got a {type(batch).__name__}. Leave "
                'out output=, or name the model\'s arguments: output={"pixel_values": "image"}.'
            )
        self._set_signature_columns_if_needed()
        taken = self._signature_columns
        inputs = dict(batch)
        for field, argument in _MODEL_ARGUMENTS.items():
            # Trainer adds "label" to every model's arguments, for its own collator to rename.
            is_taken = field in taken and field not in ("label", *self.label_names)
            if field in batch and argument not in batch and argument in taken and not is_taken:
                inputs[argument] = inputs.pop(field)
        if self._given_collator:
            columns = {**batch, **inputs}
            rows = zip(*columns.values(), strict=True)
            return dict(self.data_collator([dict(zip(columns, row, strict=True)) for row in rows]))
        if self.args.remove_unused_columns:
            return {name: value for name, value in inputs.items() if name in taken}
        return inputs


class _EvaluationBatches(DataLoaderStateMixin):  # type: ignore[misc]
    """One rank's batches without padding, and the gathering of their results from all ranks.

    Trainer's own padding would count in the loss, which is a mean over each batch.
    """

    _drop_last = True  # So that Accelerate does not trim the gathered results.

    def __init__(self, loader: Loader, trainer: Trainer) -> None:
        self._loader, self._trainer, self._accelerator = loader, trainer, trainer.accelerator
        self.dataset, self.gradient_state = loader.dataset, trainer.accelerator.gradient_state
        self._steps = max(self._of_all_ranks(len(loader)))
        self._counts: list[int] = []
        """How many samples each rank has in the current step."""

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.begin()
        inputs = None
        try:
            batches = islice(chain(self._loader, repeat(None)), self._steps)
            for step, batch in enumerate(batches, 1):
                count, batch = _without_padding(batch)
                # A rank with no sample still runs the model, since the other ranks may wait for it.
                if count or inputs is None:
                    inputs = self._trainer._to_inputs(batch)
                self._counts = self._of_all_ranks(count)
                self.end_of_dataloader = step == self._steps
                yield inputs
        finally:
            self.end()

    def gather(self, results: Any) -> Any:
        if self._trainer.args.eval_use_gather_object:
            return gather_object(results[: self._counts[self._accelerator.process_index]])
        return recursively_apply(self._gather_tensor, results, error_on_other_type=True)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        most = max(self._counts)
        padded = tensor.new_zeros((most, *tensor.shape[1:]))
        padded[: len(tensor)] = tensor[:most]
        parts = self._accelerator.gather(padded).unflatten(0, (len(self._counts), most))
        return torch.cat([part[:count] for part, count in zip(parts, self._counts, strict=True)])

    def _of_all_ranks(self, number: int) -> list[int]:
        own = torch.tensor([number], device=self._accelerator.device)
        return list(self._accelerator.gather(own).tolist())


def _in_source_order(recipe: Recipe) -> Recipe:
    sampling = recipe.sampling and msgspec.structs.replace(recipe.sampling, shuffle_window=None)
    return recipe.replace(shuffle=False, last_batch="pad", sampling=sampling)


def _without_padding(batch: Any) -> tuple[int, Any]:
    """The number of real samples, and their rows. A batch of nothing but padding stays whole."""
    if not isinstance(batch, Batch):
        return (0 if batch is None else find_batch_size(batch)), batch
    rows = batch.mask.nonzero()[0].tolist()
    if len(rows) in (0, len(batch.mask)):
        return len(rows), batch
    return len(rows), {
        name: [column[row] for row in rows] if isinstance(column, list) else column[rows]
        for name, column in batch.items()
    }
