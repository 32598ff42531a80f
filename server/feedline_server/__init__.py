"""The ZeroMQ service and the `feedline` command."""
