"""DDP and FSDP in two processes. Starting those is most of the cost, so each test runs all its scenarios in one go."""

import pytest

from .support.torchrun import torchrun


@pytest.mark.parametrize("family", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_two_processes_train_as_one_does(family):
    torchrun("--module", "tests.support.distributed", family)
