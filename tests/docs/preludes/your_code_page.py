import os

__all__ = []

# The page passes objects, which need a private server.
shared_server = os.environ.pop("FEEDLINE_SERVER")


def check(namespace):
    os.environ["FEEDLINE_SERVER"] = shared_server
