import pytest

from feedline_loader.images import prepare as module


@pytest.fixture(params=["extension", "python"])
def either_reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(module, "HAS_EXTENSION", False)
    else:
        assert module.HAS_EXTENSION, "build it with: python setup.py build_ext --inplace"
