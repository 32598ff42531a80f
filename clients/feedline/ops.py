"""The ops that a field of a recipe can list."""

from feedline_protocol.ops import *  # noqa: F403
from feedline_protocol.ops import __all__ as __all__
