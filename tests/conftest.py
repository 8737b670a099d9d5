import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from .support import routes  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _exact_and_seeded():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(params=routes.NAMES)
def route(request, monkeypatch):
    """Each back end: plain PyTorch, and Triton on the GPU or, without one, in the interpreter in both grid orders."""
    return routes.Route(request.param, monkeypatch)


@pytest.fixture(params=routes.NAMES[1:])
def triton_route(request, monkeypatch):
    return routes.Route(request.param, monkeypatch)


@pytest.fixture
def native(monkeypatch):
    """The back end that a user of this machine gets."""
    return routes.Route("cuda" if HAS_GPU else "plain", monkeypatch)


@pytest.fixture(scope="session")
def data():
    """The folder of real speech and audio formats. It is not part of the project."""
    if folder := os.environ.get("W2V2_KERNELS_DATA"):
        assert Path(folder, "speech").is_dir(), f"W2V2_KERNELS_DATA={folder} has no speech/"
        return Path(folder)
    pytest.skip("set W2V2_KERNELS_DATA to a folder with speech/ and formats/")
