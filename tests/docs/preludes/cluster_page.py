import os
from pathlib import Path

__all__ = []

Path("servers.txt").write_text(os.environ["FEEDLINE_SERVER"] + "\n")
