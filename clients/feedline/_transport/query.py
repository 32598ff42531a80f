"""Single requests that need no session: a named recipe, and a server's status."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import zmq

from feedline._transport.descriptors import (
    DESCRIPTORS_PER_POOL,
    DESCRIPTORS_PER_SERVER,
    require_descriptors,
)
from feedline._transport.discovery import ConnectionOptions, ServerDiscovery, ServerSpec
from feedline._transport.socket import DealerSocket, no_answer_error
from feedline_protocol import framing, messages
from feedline_protocol.errors import ProtocolError, RecipeError, error_named
from feedline_protocol.keys import ClientKey
from feedline_protocol.recipe import Recipe

Reply = TypeVar("Reply", bound=messages.Message)

_POLL_MILLISECONDS = 50
_RESEND_SECONDS = 1.0


def named_recipe(
    name: str,
    server: ServerSpec | None = None,
    *,
    key: str | os.PathLike[str] | None = None,
    timeout: float = 60.0,
) -> Recipe:
    """Fetch the recipe that a server's `--config` file defines under `[recipes.NAME]`.

    `server`, `key` and `timeout` mean the same as in `Loader`, except that there must be a running
    server: a private server has no named recipes.
    """
    options = ConnectionOptions.from_arguments(server, None, timeout, False, key)
    if options.is_private:
        raise RecipeError(
            f"{name!r} is not a Recipe, and there is no server to ask for a recipe of that name. "
            "Pass server=, or make a Recipe, such as presets.imagenet_train(path, batch_size=64)."
        )
    request = messages.Lookup(1, framing.sendable(name))
    addresses = ServerDiscovery(options.addresses, options.lookup).discover_once(timeout)
    return Recipe.from_dict(_query(addresses, options.key, timeout, request, messages.Found).recipe)


def fetch_status(address: str, key: ClientKey | None, timeout: float) -> dict[str, Any]:
    return _query([address], key, timeout, messages.Status(1), messages.StatusReply).status


def _query(
    addresses: Sequence[str],
    key: ClientKey | None,
    timeout: float,
    request: messages.Request,
    expected: type[Reply],
) -> Reply:
    """Send the request to every address, and return the first reply."""
    deadline = time.monotonic() + timeout
    require_descriptors(DESCRIPTORS_PER_POOL + DESCRIPTORS_PER_SERVER)
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    with context, ExitStack() as stack:
        sockets, poller = [], zmq.Poller()
        for address in addresses:
            sockets.append(socket := DealerSocket(context, address, key))
            stack.callback(socket.close)
            poller.register(socket.raw, zmq.POLLIN)
        next_send = 0.0
        while True:
            # A request is lost if the process that accepted it dies, though others may still serve.
            if time.monotonic() >= next_send:
                next_send = time.monotonic() + _RESEND_SECONDS
                for socket in sockets:
                    with suppress(zmq.Again):
                        socket.send(*framing.encode(request))
            if readable := poller.poll(_POLL_MILLISECONDS):
                break
            for socket in sockets:
                if error := socket.poll_events():
                    raise error
            if time.monotonic() > deadline:
                suspected = filter(None, (socket.suspected_auth_error for socket in sockets))
                raise next(suspected, no_answer_error(", ".join(addresses), timeout))
        reply = framing.decode_reply(readable[0][0].recv_multipart())
    if isinstance(reply, messages.Failure):
        raise error_named(reply.kind, reply.message)
    if not isinstance(reply, expected):
        raise ProtocolError(
            f"Expected a {expected.__name__}, but got a {type(reply).__name__}. "
            "Run matching Feedline releases."
        )
    return reply
