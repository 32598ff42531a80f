"""A loader as a tf.data.Dataset."""

import copy
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from feedline._batch.collate import map_output
from feedline._transport.discovery import ServerSpec
from feedline.tensorflow._loader import DatasetLoader
from feedline_protocol.errors import RecipeError
from feedline_protocol.messages import FieldSpec
from feedline_protocol.nested import NESTED_DTYPE
from feedline_protocol.recipe import Recipe

_generators: list[Any] = []
"""Keeps every generator data set alive.

A distributed iterator can outlive its data set, and still calls that data set's Python functions.
"""


def dataset(
    recipe: Recipe | str,
    server: ServerSpec | None = None,
    *,
    input_context: Any = None,
    output_signature: Any = None,
    **options: Any,
) -> Any:
    """A `tf.data.Dataset` of batches. Each iterator over it runs a new epoch.

    Takes the arguments of `feedline.Loader`, and connects immediately to learn the shapes. The
    result also has the attributes `loader`, `peek`, `state_dict` and `load_state_dict`.

    Args:
        input_context: A `tf.distribute.InputContext`, which sets `rank` and `world_size`.
        output_signature: The specs of what `collate_fn` returns.
    """
    if (options.get("collate_fn") is None) != (output_signature is None):
        raise RecipeError(
            "collate_fn and output_signature go together, because TensorFlow must know the types "
            "and shapes in advance. Pass both, or neither and use the data set's map()."
        )
    batches_per_step = 1
    if input_context is not None:
        if options.get("rank") is not None or options.get("world_size") is not None:
            raise RecipeError("Pass either input_context, or rank and world_size, but not both.")
        pipelines = input_context.num_input_pipelines
        options |= {"rank": input_context.input_pipeline_id, "world_size": pipelines}
        batches_per_step = max(1, input_context.num_replicas_in_sync // pipelines)
    loader = DatasetLoader(recipe, server, **options)
    loader.batches_per_step = batches_per_step
    try:
        return _build_dataset(loader, output_signature)
    except BaseException:
        loader.close()
        raise


def _build_dataset(loader: DatasetLoader, signature: Any) -> Any:
    is_collated = signature is not None
    if not is_collated:
        batch_shape = _batch_shape(loader)
        # If the batch size is static, a bad sample that on_error="skip" skips must keep its row.
        loader._keep_shapes |= batch_shape not in ((), (None,))
        if loader.output is None:
            masks_skipped = loader.recipe.on_error == "skip" and loader._keep_shapes
            needs_mask = masks_skipped or loader.recipe.last_batch == "pad"
            loader.output = {*loader.fields, "mask"} if needs_mask else set(loader.fields)
    # This starts the loader, which checks the names in `output`.
    cardinality = loader.steps_per_pass
    if not is_collated:
        assert loader.output is not None
        fields = ROW_SPECS | loader.fields
        signature = map_output(loader.output, lambda name: tensor_spec(fields[name], batch_shape))

    convert: Callable[[Any], Any] = (lambda x: x) if is_collated else partial(to_spec, signature)
    plain = _from_loader(loader, convert, signature, cardinality)
    if loader.repeat is None or cardinality is not None:
        # Declare the length without assert_cardinality, which would reject the short epoch after a
        # resume. Appending an empty, endlessly repeated data set makes TensorFlow consider the
        # whole infinite. take(n) then reports a length of n, but allows fewer batches.
        plain = plain.concatenate(plain.take(0).repeat())
        plain = plain if loader.repeat is None else plain.take(cardinality)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # The loader already prefetches. TensorFlow's prefetch would put the loader's state ahead of
    # the batches that a `for` loop has received.
    options.experimental_optimization.inject_prefetch = False
    plain = plain.with_options(options)
    plain.loader = loader
    # Attach the methods below to a second data set. They refer to `plain`, so attaching them to
    # `plain` would make a reference cycle and delay the release of the connection.
    result = plain.with_options(options)
    result.loader = loader
    result.state_dict = loader.state_dict
    result.load_state_dict = loader.load_state_dict
    result.peek = lambda: _to_tensors(signature, convert(loader.peek()))
    result.fingerprint = _refuse_fingerprint
    result.shard = partial(_shard, plain)
    result.cache = partial(_cache, loader, plain.cache)
    result.snapshot = partial(_cache, loader, plain.snapshot)
    return result


def _from_loader(
    loader: DatasetLoader, convert: Callable[[Any], Any], signature: Any, cardinality: int | None
) -> Any:
    """A data set that refers to the loader weakly, so that it does not keep the connection open."""
    original, unconnected = weakref.ref(loader), copy.copy(loader)
    unconnected._tracker, unconnected._training = loader._tracker, loader._training
    unconnected._cached_order = None

    def batches(identity: bytes) -> Iterator[Any]:
        return map(convert, (original() or unconnected).generate(cardinality))

    # snapshot() tells data sets apart by their graphs, which include `args`. Passing the identity
    # in `args` keeps one recipe or rank from reading the snapshot of another.
    identity = repr((loader._identity(), loader._ranks(), loader.recipe.batch_size))
    result = tf.data.Dataset.from_generator(batches, output_signature=signature, args=[identity])
    if tf.executing_eagerly():
        _generators.append(result)
    else:
        # A tf.compat.v1.Session may run the graph after the data set is dropped, so the graph must
        # keep the data set and the loader alive.
        graph = tf.compat.v1.get_default_graph()
        graph.feedline_data = [*getattr(graph, "feedline_data", ()), (result, loader)]
    return result


def _shard(plain: Any, num_shards: Any, index: Any, name: str | None = None) -> Any:
    rank, world_size = plain.loader.rank, plain.loader.world_size
    if world_size > 1 and tuple(map(tf.get_static_value, (num_shards, index))) == (
        world_size,
        rank,
    ):
        raise RecipeError(
            f"This data set is already the share of rank {rank} of {world_size}, so shard() would "
            "drop most of that share. Remove shard()."
        )
    return plain.shard(num_shards, index, name)


def _refuse_fingerprint() -> NoReturn:
    raise RecipeError(
        "fingerprint() changes from call to call for a data set that is fed from Python. To "
        'identify the data and the recipe, use state_dict()["identity"].'
    )


def _cache(loader: DatasetLoader, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loader.is_cached = True
    return method(*args, **kwargs)


def _batch_shape(loader: DatasetLoader) -> tuple[int | None, ...]:
    recipe = loader.recipe
    if not loader._uses_recipe_batch_size():
        return (None,)
    if recipe.batch_size is None:
        return ()
    is_endless = recipe.last_batch == "wrap" and loader.repeat is None
    return (recipe.batch_size if is_endless or recipe.last_batch in ("drop", "pad") else None,)


ROW_SPECS = {
    "ids": FieldSpec("ids", "int64", ()),
    "names": FieldSpec("names", "str", ()),
    "mask": FieldSpec("mask", "bool", ()),
}


def tensor_spec(field: FieldSpec, batch_shape: tuple[int | None, ...]) -> Any:
    if field.dtype in (NESTED_DTYPE, "tuple", "dict"):
        parts = {part.name: tensor_spec(part, batch_shape) for part in field.parts}
        if field.dtype == NESTED_DTYPE:
            return parts[field.name]
        return parts if field.dtype == "dict" else tuple(parts.values())
    if field.dtype == "mixed":
        raise RecipeError(
            f"The samples differ in the type or structure of {field.name!r}, or it is None, and "
            "TensorFlow must know the types in advance. Give the recipe fields that leave it out "
            "or pad it, or pass collate_fn and output_signature."
        )
    dtype = tf.string if field.dtype in ("str", "bytes") else tf.as_dtype(field.dtype)
    if not field.ragged:
        return tf.TensorSpec((*batch_shape, *field.shape), dtype)
    # Only the last axis, such as a box's 4 coordinates or an image's channels, is assumed fixed.
    has_fixed_tail = len(field.shape) > 1 and field.shape[-1] is not None
    tail = field.shape[-1:] if has_fixed_tail else ()
    varying = len(field.shape) - len(tail)
    shape = (*batch_shape, *[None] * varying, *tail)
    if not batch_shape:
        return tf.TensorSpec(shape, dtype)
    return tf.RaggedTensorSpec(shape, dtype, varying)


def to_spec(spec: Any, value: Any) -> Any:
    """Convert a batch or a column. A dense array is not copied, so TensorFlow shares its memory."""
    if isinstance(spec, dict):
        return {key: to_spec(part, value[key]) for key, part in spec.items()}
    if isinstance(spec, tuple):
        return tuple(map(to_spec, spec, value))
    if isinstance(spec, tf.RaggedTensorSpec):
        return _to_ragged(spec, [_to_array(row, spec.dtype) for row in value])
    return _to_array(value, spec.dtype)


def _to_tensors(spec: Any, value: Any) -> Any:
    if isinstance(spec, dict):
        return {key: _to_tensors(part, value[key]) for key, part in spec.items()}
    if isinstance(spec, tuple):
        return tf.nest.pack_sequence_as(spec, tf.nest.flatten([*map(_to_tensors, spec, value)]))
    if not isinstance(spec, tf.TensorSpec):
        return value
    return tf.constant(
        value if spec.dtype == tf.string else _to_array(value, spec.dtype), spec.dtype
    )


def _to_array(value: Any, dtype: Any) -> NDArray[Any]:
    if dtype != tf.string:
        return np.asarray(value, dtype.as_numpy_dtype)
    # An object array, because NumPy's string types drop trailing NUL bytes.
    return np.array(_to_bytes(value), object)


def _to_bytes(text: Any) -> Any:
    if isinstance(text, list):
        return [_to_bytes(item) for item in text]
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def _to_ragged(spec: Any, rows: list[NDArray[Any]]) -> Any:
    depth = spec.ragged_rank
    tail = spec.shape[1 + depth :].as_list()
    empty = np.empty((0, *tail), spec.dtype.as_numpy_dtype)
    values = np.concatenate([empty, *(row.reshape(-1, *tail) for row in rows)])
    shapes = np.array([np.atleast_1d(row).shape[:depth] for row in rows], np.int64)
    shapes = shapes.reshape(-1, depth)
    lengths = [np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)) for axis in range(depth)]
    flat = tf.constant(values, spec.dtype)
    return tf.RaggedTensor.from_nested_row_lengths(flat, lengths, validate=False)
