import os
import subprocess
import sys


def test_plain_dali_gets_none_of_feedlines_dali_settings():
    program = """
import os, feedline_server.cli, feedline_server.cli.bench.baselines.dali
print([name for name in os.environ if name.startswith("DALI_")])
"""
    environment = {name: text for name, text in os.environ.items() if not name.startswith("DALI_")}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.strip() == "[]"
