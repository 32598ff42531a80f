"""Checks the wheel's contents. `.ci/containers` runs this in the image of the `client` stage."""

import importlib.metadata
import importlib.util

files = {str(file) for file in importlib.metadata.files("feedline")}
packages = {name.partition("/")[0] for name in files if name.endswith(".py")}
assert packages == {"feedline", "feedline_loader", "feedline_protocol", "feedline_server"}
assert {f"{package}/py.typed" for package in packages} <= files
stubs = {name.partition(".")[0] for name in files if name.endswith(".pyi")}
assert {name.partition(".")[0] for name in files if name.endswith(".so")} == stubs != set()
assert not any(map(importlib.util.find_spec, ["nvidia", "PIL", "typer"]))
