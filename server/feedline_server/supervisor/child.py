"""The program of one GPU's process: an ordinary server, on the supervisor's sockets."""

import os
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

from feedline_protocol.errors import FeedlineError
from feedline_protocol.recipe import Recipe
from feedline_server.app import serve
from feedline_server.monitoring.logs import start_logging
from feedline_server.net.supervisor_link import SupervisorLink
from feedline_server.options import ServerOptions


def main(descriptor: int) -> NoReturn:
    link = SupervisorLink(Connection(descriptor))
    assignment = link.assignment
    options = ServerOptions.from_mapping(assignment.options)
    start_logging(options.log_format, assignment.private_folder, assignment.gpu)
    recipes = {name: Recipe.from_dict(each) for name, each in assignment.named_recipes.items()}
    try:
        folder = assignment.private_folder
        status = serve(
            options, lambda _: None, lambda: link.reply.should_stop, recipes, link, folder
        )
        link.report()  # The supervisor keeps the final counts.
    except FeedlineError as error:
        link.report(str(error))
        status = 2
    # A thread stuck on unresponsive storage must not keep the process alive.
    sys.stderr.flush()
    os._exit(status)
