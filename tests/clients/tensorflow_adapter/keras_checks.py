"""Keras on two logical CPUs. test_tf_programs.py runs this file in a process of its own.

With TF_USE_LEGACY_KERAS=1 it checks tf_keras.
"""

import contextlib
import copy
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from feedline import FeedlineWarning, Loader, RecipeError, StateError
from feedline._keras import progress
from feedline.tensorflow import LoaderState, dataset
from feedline.tensorflow._callback import _close_iterator
from support.batches import labels_only
from support.servers import eventually

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
keras = tf.keras
IS_TF_KERAS = issubclass(keras.Model, tf.Module)
MIRRORED = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class Recorder(keras.Model):
    """Records the ids of each step's rows, over all replicas."""

    def __init__(self, **options):
        super().__init__()
        self.compile("sgd", jit_compile=False, **options)
        self(tf.zeros(1, tf.int64))
        self.__dict__["seen"] = []

    def call(self, ids):
        return ids

    def train_step(self, ids):
        together = tf.distribute.get_replica_context()
        tf.numpy_function(self._note, [together.replica_id_in_sync_group, ids], [])
        return {"loss": tf.constant(0.0)}

    test_step = train_step

    def _note(self, replica, ids):
        self.seen.append((int(replica), ids.tolist()))

    def trained_on(self):
        replicas = sorted({replica for replica, _ in self.seen})
        parts = [[ids for each, ids in self.seen if each == replica] for replica in replicas]
        return [id for step in zip(*parts, strict=True) for ids in step for id in ids]


@pytest.fixture(params=[False, True], ids=["plain", "mirrored"])
def recorder(request):
    def make(**options):
        if not request.param:
            return Recorder(**options)
        with MIRRORED.scope():
            return Recorder(**options)

    return make


@pytest.fixture
def recipe(photos):
    """So short that the prefetching after one batch drains an epoch."""
    return labels_only(photos, 16, batch_size=4, shuffle=True, last_batch="drop")


@pytest.fixture
def stream(recipe, server):
    return np.concatenate(list(Loader(recipe, server, output="label", repeat=8))).tolist()


class Hooks(keras.callbacks.Callback):
    """Calls `action` with the hook's name in every hook of training."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def on_train_begin(self, logs=None):
        self.action("train_begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.action("epoch_begin")

    def on_train_batch_begin(self, batch, logs=None):
        self.action("batch_begin")

    def on_train_batch_end(self, batch, logs=None):
        self.action("batch_end")

    def on_epoch_end(self, epoch, logs=None):
        self.action("epoch_end")


def fail_at(hook, count):
    calls = []

    def action(name):
        calls.append(name)
        if calls.count(hook) == count:
            raise ZeroDivisionError

    return Hooks(action)


def rows_done(data):
    state = data.state_dict()
    return 16 * state["epoch"] + state["used"]


def ids_in(batches):
    return np.concatenate(list(batches)).tolist()


def fit(model, data, **options):
    model.fit(data, verbose=0, shuffle=False, **options)
    return model.trained_on()


@pytest.mark.parametrize(
    ("repeat", "steps", "rows"), [(1, None, 48), (1, 4, 48), (1, 2, 24), (None, 3, 36)]
)
def test_fit_skips_and_repeats_no_epoch(recorder, recipe, server, stream, repeat, steps, rows):
    data = dataset(recipe, server, output="label", repeat=repeat)
    next(iter(data))
    options = {"epochs": 3, "steps_per_epoch": steps, "callbacks": [LoaderState(data)]}
    if IS_TF_KERAS and steps == 2:
        rows = 16  # tf_keras makes no second iterator, and is not run past the end here.
        options["epochs"] = 2
    assert fit(recorder(), data, **options) == stream[:rows]


def test_without_the_callback_a_look_uses_an_epoch_number_and_fit_trains_whole_epochs(
    recorder, recipe, server, stream
):
    data = dataset(recipe, server, output="label")
    next(iter(data))
    seen = fit(recorder(), data, epochs=3)
    assert seen in (stream[16:64], stream[32:80])  # Under a strategy, Keras 3 looks too.


def test_short_epochs_and_short_fits_get_new_batches(recipe, server, stream):
    first_halves = [id for start in range(0, 64, 16) for id in stream[start : start + 8]]
    assert (
        fit(Recorder(), dataset(recipe, server, output="label").take(2), epochs=4) == first_halves
    )
    data, model = dataset(recipe, server, output="label"), Recorder()
    for _ in range(4):
        fit(model, data, steps_per_epoch=2)
    assert model.trained_on() == first_halves


PIPELINES = {
    "plain": (lambda data: data, None),
    "prefetch": (lambda data: data.prefetch(8), None),
    "repeat": (lambda data: data.repeat().prefetch(6), 4),
    "take": (lambda data: data.take(3).prefetch(8), None),
}


@pytest.mark.parametrize(
    ("recorder", "pipeline"),
    [(False, "plain"), (False, "prefetch"), (False, "take"), (True, "plain"), (True, "repeat")],
    indirect=["recorder"],
)
def test_looks_in_any_hook_leave_the_epochs_and_the_state_true(
    recorder, recipe, server, stream, pipeline
):
    data, (extend, steps) = dataset(recipe, server, output="label"), PIPELINES[pipeline]
    rows, states = 12 if pipeline == "take" else 16, []

    def look(hook):
        list(data) if hook == "epoch_end" else next(iter(data))
        if hook == "batch_end":
            states.append(rows_done(data))

    callbacks = [Hooks(look), LoaderState(data), Hooks(look)]
    seen = fit(recorder(), extend(data), epochs=3, steps_per_epoch=steps, callbacks=callbacks)
    assert seen == [id for start in (0, 16, 32) for id in stream[start : start + rows]]
    assert states[::2] == states[1::2] == [n for n in range(4, 49, 4) if (n - 4) % 16 < rows]
    assert rows_done(data) == 32 + rows


@pytest.mark.parametrize(
    ("repeat", "steps", "rows"), [(1, None, slice(32, 64)), (None, 3, slice(24, 48))]
)
def test_the_data_follows_initial_epoch(recorder, recipe, server, stream, repeat, steps, rows):
    data = dataset(recipe, server, output="label", repeat=repeat)
    options = {"steps_per_epoch": steps, "callbacks": [LoaderState(data)]}
    assert fit(recorder(), data, initial_epoch=2, epochs=4, **options) == stream[rows]


@pytest.mark.parametrize("is_new_process", [True, False])
@pytest.mark.parametrize(("repeat", "steps"), [(1, None), (None, 3)])
def test_the_data_follows_backup_and_restore(
    recipe, server, stream, tmp_path, repeat, steps, is_new_process
):
    def run(data, *more):
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path)), LoaderState(data), *more]
        return fit(Recorder(), data, epochs=4, steps_per_epoch=steps, callbacks=callbacks)

    data, per_epoch = dataset(recipe, server, output="label", repeat=repeat), steps or 4
    with pytest.raises(ZeroDivisionError):
        run(data, fail_at("batch_end", 2 * per_epoch + 1))
    if is_new_process:
        data = dataset(recipe, server, output="label", repeat=repeat)
    assert run(data) == stream[8 * per_epoch : 16 * per_epoch]


@pytest.mark.parametrize("steps", [1, 3])
def test_fit_starts_at_a_loaded_state_despite_a_look(
    recorder, recipe, server, stream, steps, recwarn
):
    first, data = (dataset(recipe, server, output="label") for _ in range(2))
    list(first.take(steps))
    data.load_state_dict(first.state_dict())
    next(iter(data))
    model = recorder()
    with pytest.raises(StateError, match="tf_keras") if IS_TF_KERAS else contextlib.nullcontext():
        fit(model, data, epochs=2, callbacks=[LoaderState(data)])
    assert model.trained_on() == stream[4 * steps : 16 if IS_TF_KERAS else 32]
    assert rows_done(data) == (16 if IS_TF_KERAS else 32)
    assert not [each.message for each in recwarn if each.category is FeedlineWarning]


@pytest.mark.parametrize("repeat", [1, None])
def test_a_callback_that_is_never_used_only_delays_the_warning(recipe, server, repeat):
    first, data = (dataset(recipe, server, output="label", repeat=repeat) for _ in range(2))
    list(first.take(1))
    data.load_state_dict(first.state_dict())
    LoaderState(data)
    next(iter(data))
    with pytest.warns(FeedlineWarning, match="rest of epoch 0"):
        list(data.repeat().take(70))


@pytest.mark.parametrize("then", ["same model", "other model", "own loop"])
@pytest.mark.parametrize(("hook", "count"), [("batch_end", 6), ("batch_begin", 7)])
def test_training_goes_on_without_the_callback_after_a_fit_that_raised(
    recipe, server, stream, hook, count, then
):
    data, model = dataset(recipe, server, output="label", repeat=None), Recorder()
    callbacks = [LoaderState(data), fail_at(hook, count)]
    try:
        fit(model, data.prefetch(8), epochs=2, steps_per_epoch=4, callbacks=callbacks)
    except ZeroDivisionError as error:
        assert rows_done(data) == 24
        kept = error if then == "same model" else None  # noqa: F841 (as a notebook keeps it)
    assert rows_done(data) == 24
    if then == "own loop":
        seen = ids_in(data.take(3))
    else:
        seen = fit(model if then == "same model" else Recorder(), data, steps_per_epoch=3)[-12:]
    assert (seen, rows_done(data)) == (stream[24:36], 36)


def test_a_step_that_raises_is_not_counted(recipe, server, stream):
    def check(step, ids):
        with tf.control_dependencies([tf.debugging.assert_less(step, tf.constant(2, tf.int64))]):
            return tf.identity(ids)

    data = dataset(recipe, server, output="label")
    with pytest.raises(tf.errors.InvalidArgumentError):
        fit(Recorder(), data.enumerate().map(check).prefetch(8), callbacks=[LoaderState(data)])
    assert rows_done(data) == 8
    assert (ids_in(data), rows_done(data)) == (stream[8:16], 16)


def test_prefetching_begins_no_epoch_after_fit(recorder, recipe, server, stream):
    data = dataset(recipe, server, output="label")
    fit(recorder(), data.repeat().prefetch(100), steps_per_epoch=4, callbacks=[LoaderState(data)])
    assert (rows_done(data), ids_in(data)) == (16, stream[16:32])


def test_evaluate_and_predict_each_take_a_whole_new_epoch(recorder, recipe, server, stream):
    data, model = dataset(recipe, server, output="label"), recorder()
    model.evaluate(data, verbose=0)
    model.evaluate(data, verbose=0)
    seen = model.trained_on() + model.predict(data, verbose=0).tolist()
    # Under a strategy, Keras 3 reads a batch before evaluate(), which uses an epoch number.
    looks_first = model.distribute_strategy is MIRRORED and not IS_TF_KERAS
    assert seen == (stream[16:32] + stream[48:80] if looks_first else stream[:48])


@pytest.mark.parametrize(("repeat", "steps", "rows"), [(1, None, 48), (None, 4, 56)])
def test_the_state_is_true_to_the_steps_trained(
    recorder, recipe, server, stream, repeat, steps, rows
):
    def run(saved, epochs):
        data = dataset(recipe, server, output="label", repeat=repeat)
        if saved:
            data.load_state_dict(saved)
        state, states = LoaderState(data), []
        saver = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: states.append(state.state_dict())
        )
        options = {"epochs": epochs, "steps_per_epoch": steps, "callbacks": [state, saver]}
        return fit(recorder(), data.prefetch(8), **options), states

    _, states = run(None, epochs=2)
    assert [(each["epoch"], each["used"]) for each in states] == [
        (epoch, used) for epoch in (0, 1) for used in (4, 8, 12, 16)
    ]
    if IS_TF_KERAS and repeat:
        return  # Refused, as test_fit_starts_at_a_loaded_state_despite_a_look shows.
    resumed, later_states = run(states[5], epochs=2)
    assert resumed == stream[24:rows]
    assert later_states[:2] == states[6:]


def test_a_second_fit_goes_on_where_the_first_stopped(recorder, recipe, server, stream):
    data, model = dataset(recipe, server, output="label", repeat=None), recorder()
    for _ in range(2):
        fit(model, data.prefetch(8), steps_per_epoch=3, callbacks=[LoaderState(data)])
    assert model.trained_on() == stream[:24]


@pytest.mark.parametrize("pipeline", ["plain", "prefetch", "repeat"])
def test_the_state_accounts_for_steps_per_execution(recipe, server, stream, pipeline):
    data, model = dataset(recipe, server, output="label"), Recorder(steps_per_execution=3)
    (extend, steps), counts = PIPELINES[pipeline], []

    def look(hook):
        if hook == "batch_end":
            list(data)
            counts.append((rows_done(data), len(model.trained_on())))

    callbacks = [LoaderState(data), Hooks(look)]
    seen = fit(model, extend(data), epochs=2, steps_per_epoch=steps, callbacks=callbacks)
    # Keras 3 completes an execution that goes past steps_per_epoch.
    assert seen == stream[: 48 if steps and not IS_TF_KERAS else 32]
    assert [state for state, _ in counts] == [rows for _, rows in counts]


def fit_and_compare_states(model, data, pipeline, then=lambda: None, **options):
    """Check the state after each call of the train function, and then call `then`."""
    counts = []

    def note(hook):
        if hook == "batch_end":
            counts.append((rows_done(data), len(model.trained_on())))
            then()

    seen = fit(model, pipeline, callbacks=[LoaderState(data), Hooks(note)], **options)
    assert [state for state, _ in counts] == [rows for _, rows in counts]
    return seen


def wait_for_newest_pass_to_close(data):
    eventually(lambda: not data.loader._tracker.training[-1].is_open)


def test_steps_are_counted_while_the_prefetch_thread_is_between_passes(recipe, server, stream):
    def pause():
        time.sleep(0.3)
        yield from ()

    def wait_for_second_pass():
        eventually(lambda: data.loader.steps >= 8)
        wait_for_newest_pass_to_close(data)

    data, model = dataset(recipe, server, output="label"), Recorder(steps_per_execution=3)
    gap = tf.data.Dataset.from_generator(pause, output_signature=data.element_spec)
    pipeline = data.concatenate(gap).repeat().prefetch(100)
    seen = fit_and_compare_states(model, data, pipeline, wait_for_second_pass, steps_per_epoch=6)
    assert seen == stream[:24]


@pytest.mark.parametrize(("per_call", "repeats"), [(1, False), (3, False), (3, True)])
def test_counting_does_not_wait_for_a_pass_that_cannot_begin(
    recipe, server, stream, monkeypatch, per_call, repeats
):
    def sleep(seconds):
        pytest.fail("Waited for the next pass.")

    def hold_back(ids):
        tf.numpy_function(lambda: wait_for_newest_pass_to_close(data), [], [])
        return ids

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    data, model = dataset(recipe, server, output="label"), Recorder(steps_per_execution=per_call)
    pipeline = data.prefetch(8).map(hold_back).repeat(3 if repeats else 1)
    assert fit_and_compare_states(model, data, pipeline, epochs=1 if repeats else 3) == stream[:48]


def test_a_look_between_two_passes_of_a_repeating_pipeline_is_not_counted(recipe, server, stream):
    def look():
        wait_for_newest_pass_to_close(data)
        next(iter(data))

    data = dataset(recipe, server, output="label")
    pipeline = data.prefetch(8).repeat()
    seen = fit_and_compare_states(Recorder(), data, pipeline, look, steps_per_epoch=12)
    assert seen == stream[:48]


def test_a_pass_that_begins_during_such_a_look_is_counted(recipe, server, stream):
    data = dataset(recipe, server, output="label")
    data.loader._start_training(0, None)
    data.loader._training.begin_iterator()
    seen, look, trainer = list(data), iter(data), iter(data)
    next(look)
    seen.append(next(trainer))
    del look
    seen.append(next(trainer))
    data.loader._training.count(6)
    assert (ids_in(seen), rows_done(data)) == (stream[:16] + stream[32:40], 40)


def test_with_an_input_context_each_replica_takes_a_batch(recipe, server, stream):
    made = []

    def make(context):
        made.append(dataset(recipe, server, output="label", input_context=context, repeat=None))
        return made[0]

    distributed = MIRRORED.distribute_datasets_from_function(make)
    with MIRRORED.scope():
        model = Recorder()
    state = LoaderState(made[0])
    assert fit(model, distributed, steps_per_epoch=3, callbacks=[state]) == stream[:24]
    assert (state.state_dict()["epoch"], state.state_dict()["used"]) == (1, 8)


def test_fit_calls_the_wrapped_train_function_with_its_iterator(recorder, recipe, server):
    """Fails if Keras changes what `_wrap_train_function` relies on."""
    data, model, iterators = dataset(recipe, server, output="label"), recorder(), []
    state = LoaderState(data)
    model.make_train_function()
    original = model.train_function
    note = Hooks(lambda hook: hook == "batch_end" and iterators.append(state._iterator))
    fit(model, data, callbacks=[state, note])
    assert len(iterators) == 4
    assert None not in iterators
    assert model.train_function is original


@pytest.mark.parametrize(
    "distribute", [lambda data: data, MIRRORED.experimental_distribute_dataset]
)
def test_closing_an_iterator_ends_its_pass(recipe, server, distribute):
    """Fails if TensorFlow changes what `_close_iterator` relies on."""
    data = dataset(recipe, server, output="label", repeat=None)
    iterator = iter(distribute(data.prefetch(2)))
    next(iterator)
    current = data.loader._tracker.followed
    assert current.is_open
    _close_iterator(iterator)
    assert not current.is_open


def test_a_callback_can_save_and_copy_the_model(recipe, server, tmp_path):
    data = dataset(recipe, server, output="label")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    copies = []

    def save(epoch, logs):
        model.save(path := str(tmp_path / "model.keras"))
        pickled = pickle.loads(pickle.dumps(model))
        copies.extend([keras.models.load_model(path), pickled, copy.deepcopy(model)])

    pairs = data.map(lambda ids: (tf.cast(ids[:, None], tf.float32) / 16,) * 2)
    saver = keras.callbacks.LambdaCallback(on_epoch_end=save)
    model.fit(pairs, verbose=0, shuffle=False, callbacks=[saver, LoaderState(data)])
    assert (len(copies), rows_done(data)) == (3, 16)
    for each in copies:
        assert each.train_function is None
        np.testing.assert_array_equal(each.get_weights()[0], model.get_weights()[0])


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_a_loop_that_hides_its_iterator_is_counted_despite_looks(recipe, server, stream):
    """As on Keras's JAX and PyTorch backends."""
    data, seen = dataset(recipe, server, output="label"), []
    state = LoaderState(data)
    state.set_model(Recorder())
    state.on_train_begin()
    for epoch in (1, 2):
        next(iter(data))
        state.on_epoch_begin(epoch)
        for step, ids in enumerate(data.prefetch(8)):
            state.on_train_batch_begin(step)
            seen += ids.numpy().tolist()
            state.on_train_batch_end(step)
            assert rows_done(data) == 16 + len(seen)
    state.on_train_end()
    assert seen == stream[16:48]


@pytest.mark.skipif(not IS_TF_KERAS, reason="Keras 3 resumes only at the start of an epoch")
def test_a_backup_from_mid_epoch_warns(recipe, server, tmp_path):
    def run(*more):
        data = dataset(recipe, server, output="label", repeat=None)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), save_freq=1)
        fit(Recorder(), data, steps_per_epoch=4, callbacks=[backup, LoaderState(data), *more])

    with pytest.raises(ZeroDivisionError):
        run(fail_at("batch_end", 2))
    with pytest.warns(FeedlineWarning, match="resumes at step 2"):
        run()


def test_the_callback_wants_feedlines_own_data_set(recipe, server):
    with pytest.raises(RecipeError, match="before any map"):
        LoaderState(dataset(recipe, server).prefetch(1))
