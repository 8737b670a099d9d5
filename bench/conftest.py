import pytest
import torch

from .measure import Race


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture
def race(benchmark):
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.cuda.empty_cache()
    with torch.no_grad():
        yield Race(benchmark)
