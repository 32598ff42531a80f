import os
import re

import pytest

from support.images import write_class_folders
from support.servers import Server

# Both libraries would otherwise ask the network for news when they are imported or used.
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_DATASETS_OFFLINE="1", HF_HUB_OFFLINE="1")

# These folders and imports need packages that only the `dev` extra installs.
DEV_FOLDERS = re.compile(r"\w+_adapter|docker|object_store")
DEV_IMPORTS = re.compile(
    r"^(import|from) "
    r"(albumentations|datasets|pandas|pyarrow|pycocotools|tensorflow|timm|torch|webdataset)",
    re.MULTILINE,
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out frameworks and slow tests")


def pytest_ignore_collect(collection_path, config):
    if not config.getoption("quick"):
        return None
    if collection_path.suffix == ".py":
        return bool(DEV_IMPORTS.search(collection_path.read_text())) or None
    return bool(DEV_FOLDERS.fullmatch(collection_path.name)) or None


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name in [name for name in os.environ if name.startswith("FEEDLINE_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """24 JPEGs in three class folders. Not to be changed."""
    root = tmp_path_factory.mktemp("photos")
    write_class_folders(root)
    return root


@pytest.fixture(scope="session")
def server(isolated_environment):
    """The address of a server on the tuned CPU engine that can read every file."""
    with Server("/", "--engine", "tuned") as running:
        yield running.address


@pytest.fixture(scope="session")
def graph_server(isolated_environment):
    """The address of a server that runs the DALI graph on the CPU."""
    with Server("/", "--engine", "dali", "--threads", 2) as running:
        yield running.address


@pytest.fixture(params=["server", "graph_server"], ids=["tuned", "graph"])
def any_server(request):
    """Each engine in turn."""
    return request.getfixturevalue(request.param)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and item.config.getoption("quick"):
        pytest.skip("slow, or needs a framework")
    if item.get_closest_marker("gpu"):
        from feedline_loader.engines.cuda_driver import count_gpus
        from feedline_protocol.errors import ServerError

        try:
            count_gpus()
        except ServerError as why:
            pytest.skip(str(why))
