"""The key-value store of the coordination service that `MultiWorkerMirroredStrategy` starts."""

from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from feedline._distributed.stores import Store

READ_TIMEOUT_MS = 5000


class CoordinationStore(Store):
    """The service cannot replace a value, and it waits when asked for a missing key."""

    errors = (tf.errors.OpError,)

    def set(self, key: str, value: bytes) -> None:
        while not self._insert(key, value):
            coordinated_context().delete_config_key_value(key)

    def get(self, key: str) -> bytes | None:
        self._insert(key, b"")  # So that the key is never missing.
        return coordinated_context().get_config_key_value(key, READ_TIMEOUT_MS).encode() or None

    def _insert(self, key: str, value: bytes) -> bool:
        with suppress(tf.errors.AlreadyExistsError):
            coordinated_context().set_config_key_value(key, value.decode())
            return True
        return False


def coordinated_context() -> Any:
    """TensorFlow's context, or None if it has no coordination service. Uses a private API."""
    found = context.context()
    return None if found.coordination_service is None else found
