import pytest


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On images this small, PyTorch's threads only wait for each other."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
