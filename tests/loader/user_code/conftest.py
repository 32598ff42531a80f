import pytest

from feedline import Loader
from support.batches import labels_only


@pytest.fixture(scope="package")
def private(photos):
    """Keeps one private server running for all loaders, so that it imports PyTorch once."""
    with Loader(labels_only(photos, 1), server_options={"threads": 2, "device": "cpu"}) as loader:
        len(loader)
        yield
