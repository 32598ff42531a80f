"""Serving any map-style data set through `sources.Dataset`."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.data import Subset, default_collate

from feedline._batch.batch import Batch
from feedline._batch.nested import to_samples
from feedline._warnings import warn
from feedline.torch._data_loader.own_classes import OwnClasses
from feedline.torch._data_loader.worker_start import Workers
from feedline_protocol.code import WithWorkerStart, digest_of, pickle_object
from feedline_protocol.nested import WHOLE_SAMPLE, Arrays, Container, Fill, Node, gather
from feedline_protocol.recipe import Field
from feedline_protocol.sources import Dataset


class DatasetRoute:
    calls_script = False
    fields = (Field(WHOLE_SAMPLE),)

    def __init__(self, dataset: Any, workers: Workers | None, why_not_native: str) -> None:
        name = type(dataset).__qualname__
        self._workers, self._classes = workers, OwnClasses()
        self._pickled = pickle_object(self._served(dataset))
        self.source = Dataset(self._pickled)
        self.description = f"{name} runs in the server's worker processes, as a sources.Dataset."
        if why_not_native:
            self.description += f" It is not read natively, because {why_not_native}."
        _warn_of_getitems(dataset)

    def is_current(self, dataset: Any) -> bool:
        return digest_of(self._served(dataset)) == self._pickled.digest

    def samples(self, rows: Batch, *, copy: bool) -> list[Any]:
        node = gather(rows[WHOLE_SAMPLE])
        return to_samples(node, len(rows.ids), _to_tensor, copy=copy, fill=self._classes.fill)

    def default_collate(self, rows: Batch) -> Any:
        return _collate(gather(rows[WHOLE_SAMPLE]), len(rows.ids), self._classes.fill)

    def _served(self, dataset: Any) -> Any:
        return WithWorkerStart(dataset, self._workers.start) if self._workers else dataset


def _warn_of_getitems(dataset: Any) -> None:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    method = getattr(type(dataset), "__getitems__", None)
    # In these libraries, the method gives the same samples as `__getitem__`.
    if method and method.__module__.partition(".")[0] not in ("torch", "datasets"):
        warn(
            f"{method.__qualname__} is not called, because each sample has its own seed. The "
            "samples come from __getitem__. Move any work on a whole batch into a collate_fn."
        )


def _collate(node: Node, count: int, fill: Fill, sequence: type = list) -> Any:
    """`sequence` is the type in which `default_collate` would get these values, and return text."""
    if isinstance(node, Container):
        sequence = tuple if node.keys is None else list
        items = [_collate(item, count, fill, sequence) for item in node.items]
        # default_collate turns a plain tuple into a list.
        return items if node.kind == "tuple" else fill(node)(items)
    if isinstance(node, Arrays) and node.kind != "image" and not node.details:
        return torch.from_numpy(node.stack.joined())
    return default_collate(sequence(to_samples(node, count, _to_tensor, fill=fill)))


def _to_tensor(array: NDArray[Any], details: dict[str, Any]) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    tensor = tensor.bfloat16() if details.get("bfloat16") else tensor
    if "torchvision" not in details:
        return tensor
    from torchvision import tv_tensors

    kinds = {kind.__name__: kind for kind in tv_tensors.TVTensor.__subclasses__()}
    # msgpack has turned tuples, such as `canvas_size`, into lists.
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in details["options"].items()}
    wrapped: torch.Tensor = kinds[details["torchvision"]](tensor, **options)
    return wrapped
