"""Servers on the nodes of a Ray cluster. Ray keeps them running; batches travel over ZeroMQ."""

from importlib.util import find_spec

from feedline_protocol.errors import MissingExtraError

if find_spec("ray") is None:
    raise MissingExtraError.for_feature("Running servers on Ray", "ray")

from feedline.ray._servers import Servers, find, start
from feedline.ray._supervisor import ServerState

__all__ = ["ServerState", "Servers", "find", "start"]
