"""Run by test_back_ends.py, once for each back end."""

import runpy
import sys

import numpy as np
import pytest

import feedline
from feedline import presets
from support.images import write_learnable_folders
from support.shared import REPOSITORY

sys.modules["tensorflow"] = None  # As if it were not installed.

import keras  # noqa: E402

from feedline.keras import LoaderState, dataset  # noqa: E402


class Recorder(keras.Model):
    """Takes sample ids as its input, and keeps those that it trains on."""

    def __init__(self, **compile_options):
        super().__init__()
        self.dense, self.seen = keras.layers.Dense(1), Seen()
        self.compile("sgd", "mae", run_eagerly=True, **compile_options)

    def call(self, ids):
        return self.dense(keras.ops.cast(ids[:, None], "float32")) * 0 + ids[:, None]

    def train_step(self, *arguments):
        self.seen.batches.append(np.asarray(arguments[-1][0]).tolist())
        return super().train_step(*arguments)


class Seen:
    """Keras would wrap a list that is an attribute of the model itself."""

    def __init__(self):
        self.batches = []


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=5, size=8, last_batch="partial")


def expected(recipe, server, epochs):
    with feedline.Loader(recipe, server, output="ids") as loader:
        return [ids.tolist() for _ in range(epochs) for ids in loader]


def fit(model, data, *callbacks, **options):
    model.fit(data, callbacks=[LoaderState(data), *callbacks], verbose=0, **options)
    return model.seen.batches


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_trains_on_each_epoch_whole(recipe, server, steps_per_execution):
    data = dataset(recipe, server, output=("ids", "label"))
    seen = fit(Recorder(steps_per_execution=steps_per_execution), data, epochs=2)
    assert seen == expected(recipe, server, 2)
    assert data.loader.epoch == 2


def test_fit_resumes_in_mid_epoch(recipe, server):
    data, states = dataset(recipe, server, output=("ids", "label")), []
    save = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(data.state_dict())
    )
    whole = fit(Recorder(), data, save, epochs=3)
    resumed = dataset(recipe, server, output=("ids", "label"))
    resumed.load_state_dict(states[6])
    assert fit(Recorder(), resumed, initial_epoch=resumed.loader.epoch, epochs=3) == whole[7:]


def test_steps_per_epoch_cut_an_endless_data_set(recipe, server):
    data = dataset(recipe, server, output=("ids", "label"), repeat=None)
    assert fit(Recorder(), data, epochs=3, steps_per_epoch=3) == expected(recipe, server, 2)[:9]


def test_evaluate_and_predict_see_each_sample_once(photos, server):
    recipe = presets.imagenet_eval(photos, batch_size=5, size=8)
    data = dataset(recipe, server, output=("ids", "label"))
    error = np.mean(np.abs(np.arange(24) - np.arange(24) // 8))
    history = Recorder().fit(data, validation_data=data, epochs=2, verbose=0).history
    assert history["val_loss"] == pytest.approx([error] * 2)
    assert Recorder().evaluate(data, verbose=0) == pytest.approx(error)
    assert Recorder().predict(data, verbose=0).ravel().tolist() == list(range(24))


def test_class_weight_is_not_silently_ignored(recipe, server):
    with pytest.raises(feedline.RecipeError, match="class_weight"):
        Recorder().fit(dataset(recipe, server), class_weight={0: 2.0})


def test_the_callers_own_variables_are_not_taken_for_arguments_of_fit(recipe, server):
    data, y = dataset(recipe, server), 5
    assert data.num_batches == y


def test_processes_that_share_a_model_replica_share_a_rank(recipe, server, monkeypatch):
    class FourProcesses(keras.distribution.ModelParallel):
        num_processes, num_model_replicas, _process_id = 4, 2, 3

    # A real mesh of this size needs four processes.
    monkeypatch.setattr(keras.distribution, "distribution", lambda: object.__new__(FourProcesses))
    loader = dataset(recipe, server).loader
    assert (loader.rank, loader.world_size) == (1, 2)


def test_the_example_learns_and_resumes(server, tmp_path, monkeypatch, capsys):
    folder = write_learnable_folders(tmp_path / "learnable")
    options = [folder, "--size", 32, "--batch-size", 16, "--checkpoint", tmp_path / "run"]
    for epochs in (3, 4):
        capsys.readouterr()
        arguments = map(str, [*options, "--server", server, "--epochs", epochs])
        monkeypatch.setattr(sys, "argv", ["train_keras.py", *arguments])
        runpy.run_path(str(REPOSITORY / "examples/train_keras.py"), run_name="__main__")
    resumed = capsys.readouterr().out
    assert [line for line in resumed.splitlines() if "Epoch" in line] == ["Epoch 4/4"]
    assert float(resumed.split()[-1]) >= 0.9
