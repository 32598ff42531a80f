"""Custom batching with a data set class that is written for `paddle.io.DataLoader`."""

import numpy as np
import paddle
import pytest

import feedline
from feedline import Field, Recipe, ops, sources
from feedline.paddle import Loader

BUCKETS = [[0, 1], [4, 3, 2], [5]]


@pytest.fixture(scope="module")
def sentences():
    class Sentences(paddle.io.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return {
                "tokens": np.arange(1, index + 2),
                "boxes": np.ones((index % 3, 4), np.float32),
                "label": paddle.to_tensor([index % 2]),
            }

    dataset = Sentences()
    source = sources.Dataset(dataset)
    # While this loader is open, the tests share its server and its workers.
    with Loader(Recipe(source), server_options={"device": "cpu", "code_workers": 1}) as loader:
        loader.peek()
        yield dataset, source


def pad(samples):
    longest = max(len(sample["tokens"]) for sample in samples)
    rows = [np.pad(sample["tokens"], (0, longest - len(sample["tokens"]))) for sample in samples]
    return [np.stack(rows), paddle.stack([sample["label"] for sample in samples])]


def described(batches):
    """Everything about the tensors of batches that are lists or dicts."""
    return [
        [(type(tensor), tensor.dtype, tensor.shape, tensor.tolist()) for tensor in values]
        for batch in batches
        for values in [batch.values() if isinstance(batch, dict) else batch]
    ]


def test_a_collate_fn_and_buckets_give_paddles_batches(sentences):
    dataset, source = sentences
    options = {"batch_sampler": BUCKETS, "collate_fn": pad}
    with Loader(Recipe(source), **options) as loader:
        assert len(loader) == 3
        assert described(loader) == described(paddle.io.DataLoader(dataset, **options))


def test_unbatched_samples_are_tensors_with_no_leading_axis(sentences):
    dataset, source = sentences
    expected = [[paddle.to_tensor(value) for value in dataset[n].values()] for n in range(6)]
    with Loader(Recipe(source)) as loader:
        assert described(loader) == described(expected)
    with Loader(Recipe(source), collate_fn=lambda sample: sample["tokens"][-1:]) as loader:
        assert paddle.concat(list(loader)).tolist() == [1, 2, 3, 4, 5, 6]


def test_fields_are_padded_or_stay_ragged(sentences):
    fields = [Field("tokens", [ops.Pad(value=-1)]), Field("boxes", [ops.Ragged()]), Field("label")]
    with Loader(Recipe(sentences[1], fields, batch_size=3)) as loader:
        batch = loader.peek()
    assert batch["tokens"].tolist() == [[1, -1, -1], [1, 2, -1], [1, 2, 3]]
    assert batch["tokens_length"].tolist() == [1, 2, 3]
    assert [boxes.shape for boxes in batch["boxes"]] == [[0, 4], [1, 4], [2, 4]]
    assert batch["label"].tolist() == [[0], [1], [0]]


def test_a_value_that_cannot_be_batched_is_named_with_the_option_that_would_work(sentences):
    message = r"'tokens'\] cannot be batched: sample '#1' has the shape \(2,\).*Pad\(\)"
    with (
        Loader(Recipe(sentences[1], batch_size=2)) as loader,
        pytest.raises(feedline.BatchError, match=message),
    ):
        loader.peek()
