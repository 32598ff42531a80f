import sys

# MindSpore has no release for Python 3.13.
collect_ignore_glob = ["test_*.py"] if sys.version_info >= (3, 13) else []
