import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from feedline import FeedlineWarning, Field, Recipe, RecipeError, Sampling, ops, presets, sources
from feedline.torch import Loader
from feedline.torch.transformers import Trainer
from support.images import write_learnable_folders
from support.shared import REPOSITORY

COUNT = 21


def tiny_model():
    torch.manual_seed(0)
    sizes = {"num_stages": 1, "hidden_sizes": [8], "depths": [1], "num_labels": COUNT}
    config = transformers.ConvNextConfig(initializer_range=0.5, **sizes)
    return transformers.ConvNextForImageClassification(config)


def numbered(photos):
    """Each label is its sample's id."""
    return sources.Items(sorted(Path(photos).glob("*/*.jpg"))[:COUNT], range(COUNT))


def make_trainer(folder, data=None, options=(), **arguments):
    arguments = {"use_cpu": True, "disable_tqdm": True, "num_train_epochs": 2} | arguments
    training = transformers.TrainingArguments(str(folder), **arguments)
    return Trainer(tiny_model(), training, train_dataset=data, **dict(options))


def train(folder, photos, resume=None, size=2, **arguments):
    """The labels of each batch, and the final weights' sum."""
    recipe = presets.imagenet_train(numbered(photos), batch_size=size, size=16)
    recipe = recipe.replace(last_batch="partial")
    trainer, seen = make_trainer(folder, recipe, save_steps=2, **arguments), []
    trainer.model.register_forward_pre_hook(
        lambda model, args, inputs: seen.append(inputs["labels"].tolist()), with_kwargs=True
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return seen, sum(each.double().abs().sum().item() for each in trainer.model.parameters())


def evaluation(photos, batch_size):
    return presets.imagenet_eval(numbered(photos), batch_size=batch_size, size=16)


def run_rank(photos):
    found = {"whole": train("whole", photos)}
    found["resumed"] = train("resumed", photos, "whole/checkpoint-8")
    trainer = make_trainer("unused", options={"compute_metrics": lambda p: {"n": len(p.label_ids)}})
    # With a batch size of 5, rank 1 has only padding at the last step. With 1, it has no batch.
    for name, data in {
        "4": evaluation(photos, 4),
        "5": evaluation(photos, 5),
        "1": Loader(evaluation(photos, 1), output={"pixel_values": "image", "labels": "label"}),
    }.items():
        output = trainer.predict(data)
        found[name] = output.predictions.tolist(), output.label_ids.tolist(), trainer.evaluate(data)
    Path(f"{trainer.args.process_index}.json").write_text(json.dumps(found))


@pytest.fixture(autouse=True)
def shared_server(server, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SERVER", server)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, photos, server):
    folder = tmp_path_factory.mktemp("ranks")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(REPOSITORY / "tests")}
    subprocess.run(
        [sys.executable, *launcher, "--nproc-per-node=2", __file__, photos],
        cwd=folder,
        env=os.environ | variables | {"FEEDLINE_SERVER": server},
        check=True,
    )
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def flatten(*runs):
    return [label for batches in runs for batch in batches for label in batch]


def test_two_ranks_train_on_each_sample_once_and_resume_in_mid_epoch(two_ranks):
    _, ranks = two_ranks
    for epoch in (slice(0, 6), slice(6, None)):
        assert sorted(flatten(*(rank["whole"][0][epoch] for rank in ranks))) == list(range(COUNT))
    for rank in ranks:
        assert rank["resumed"] == [rank["whole"][0][8:], rank["whole"][1]]


def test_a_checkpoint_of_two_ranks_resumes_on_one(two_ranks, photos, tmp_path):
    folder, ranks = two_ranks
    seen, _ = train(tmp_path, photos, folder / "whole/checkpoint-8")
    assert sorted(flatten(seen, *(rank["whole"][0][6:8] for rank in ranks))) == list(range(COUNT))


@pytest.mark.parametrize("batch_size", ["4", "5", "1"])
def test_two_ranks_evaluate_exactly_21_samples(two_ranks, photos, batch_size):
    with Loader(evaluation(photos, COUNT)) as loader, torch.no_grad():
        batch = loader.peek()
        expected = tiny_model().eval()(batch["image"], labels=batch["label"])
    for rank in two_ranks[1]:
        predictions, labels, metrics = rank[batch_size]
        assert labels == list(range(COUNT))
        np.testing.assert_allclose(predictions, expected.logits, atol=1e-4)
        assert metrics["eval_n"] == COUNT
        assert metrics["eval_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)


@pytest.mark.parametrize(("step", "batches"), [(2, 6), (4, 11), (6, 17)])
def test_resuming_with_gradient_accumulation(tmp_path, photos, step, batches):
    seen, weights = train(tmp_path, photos, gradient_accumulation_steps=3)
    checkpoint = tmp_path / f"checkpoint-{step}"
    resumed = train(tmp_path / "again", photos, checkpoint, gradient_accumulation_steps=3)
    assert resumed == (seen[batches:], weights)


@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (1, 1), (4, 2)])
def test_a_run_keeps_its_epochs_at_another_global_batch_size(
    two_ranks, photos, tmp_path, size, accumulation
):
    folder, ranks = two_ranks
    options = {"gradient_accumulation_steps": accumulation}
    seen, _ = train(tmp_path, photos, folder / "whole/checkpoint-4", size, **options)
    labels = flatten(seen, *(rank["whole"][0][:4] for rank in ranks))
    assert sorted(labels) == sorted(2 * list(range(COUNT)))
    last = Path(transformers.trainer_utils.get_last_checkpoint(tmp_path))
    assert torch.load(last / "scheduler.pt")["_last_lr"][0] == 0


def test_a_run_reaches_max_steps_on_fewer_ranks(two_ranks, photos, tmp_path):
    seen, _ = train(tmp_path, photos, two_ranks[0] / "whole/checkpoint-10", 1, max_steps=20)
    assert len(seen) == 10


def test_a_checkpoint_without_a_loader_state_resumes_by_its_step(tmp_path, photos):
    seen, weights = train(tmp_path, photos)
    file = tmp_path / "checkpoint-14/trainer_state.json"
    state = json.loads(file.read_text())
    del state["stateful_callbacks"]["feedline.Loader"]
    file.write_text(json.dumps(state))
    assert train(tmp_path / "again", photos, file.parent) == (seen[14:], weights)


def test_a_data_collator_and_metrics_by_batch(tmp_path, photos):
    calls = []

    def collate(samples):
        images = torch.stack([each["pixel_values"] for each in samples])
        return {"pixel_values": images, "labels": torch.tensor([0 * s["label"] for s in samples])}

    def metrics(prediction, compute_result):
        calls.append((prediction.label_ids.tolist(), compute_result))
        return {}

    options = {"data_collator": collate, "compute_metrics": metrics}
    options["eval_dataset"] = {"photos": evaluation(photos, 16)}
    assert (
        "eval_photos_loss"
        in make_trainer(tmp_path, None, options, batch_eval_metrics=True).evaluate()
    )
    assert calls == [([0] * 16, False), ([0] * 5, True)]


def test_predictions_stay_in_order_with_buckets_and_a_window(tmp_path, photos):
    buckets = ops.AspectBuckets([(16, 24), (16, 16), (24, 16)])
    fields = [Field("image", [ops.Decode(), buckets, ops.Normalize(), ops.Layout("CHW")])]
    options = {"shuffle": True, "sampling": Sampling(shuffle_window=8)}
    recipe = Recipe(numbered(photos), [*fields, Field("label")], 4, **options)
    trainer = make_trainer(tmp_path)
    with pytest.raises(RecipeError, match="batch_size=1"):
        trainer.predict(recipe)
    assert trainer.predict(recipe.replace(batch_size=1)).label_ids.tolist() == list(range(COUNT))


def test_mistakes(tmp_path, photos):
    recipe = presets.imagenet_train(photos, batch_size=4, size=16)
    with pytest.warns(FeedlineWarning, match="instead of per_device_train_batch_size=64"):
        trainer = make_trainer(tmp_path, recipe, per_device_train_batch_size=64)
    with pytest.raises(RecipeError, match="would not count each sample once"):
        trainer.evaluate(Loader(recipe))
    with pytest.raises(RecipeError, match="remove repeat=2"):
        make_trainer(tmp_path, Loader(recipe, repeat=2))
    with pytest.raises(RecipeError, match="as a mapping"):
        make_trainer(tmp_path, Loader(recipe, output=("image", "label"))).train()


def test_the_example(tmp_path):
    data = str(write_learnable_folders(tmp_path / "data"))
    tiny_model().save_pretrained(tmp_path / "model")
    transformers.ConvNextImageProcessor().save_pretrained(tmp_path / "model")
    main = runpy.run_path(str(REPOSITORY / "examples/train_transformers.py"))["main"]
    flags = ["--model", str(tmp_path / "model"), "--output", str(tmp_path), "--size=16"]
    metrics = main([data, data, *flags, "--epochs=1"])
    resumed = main([data, data, *flags, "--epochs=2", "--resume"])
    assert (metrics["epoch"], resumed["epoch"]) == (1, 2)
    assert resumed["eval_loss"] < metrics["eval_loss"]


if __name__ == "__main__":
    run_rank(sys.argv[1])
