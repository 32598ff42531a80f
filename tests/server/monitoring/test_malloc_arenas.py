import os
import subprocess
import sys

import pytest

# glibc prints one "Arena N:" heading for each arena.
ALLOCATE_ON_MANY_THREADS = """
import ctypes, sys, threading
from feedline_server.monitoring.memory import limit_malloc_arenas

limit_malloc_arenas(int(sys.argv[1]))
barrier = threading.Barrier(8)
threads = [threading.Thread(target=lambda: (bytearray(9999), barrier.wait())) for _ in range(8)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.parametrize(
    ("threads", "variables", "arenas"), [(2, {}, 1), (8, {}, 2), (2, {"MALLOC_ARENA_MAX": "3"}, 3)]
)
def test_the_arenas_follow_the_threads_unless_the_operator_chose(threads, variables, arenas):
    environment = {k: v for k, v in os.environ.items() if k != "MALLOC_ARENA_MAX"} | variables
    command = [sys.executable, "-c", ALLOCATE_ON_MANY_THREADS, str(threads)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stderr.count("Arena ") == arenas
