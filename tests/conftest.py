import os
from pathlib import Path

import pytest
import torch

from charcnn_ext.ops import native


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=native.INSTRUCTION_SETS)
def cpu_path(request, monkeypatch):
    """Runs a test on each build of the CPU kernels."""
    if request.param not in native.usable_instruction_sets():
        pytest.skip(f"{request.param} is not built, or this processor lacks it")
    monkeypatch.setenv("CHARCNN_CPU", request.param)
    native.cpu.cache_clear()
    yield request.param
    native.cpu.cache_clear()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def test_data():
    """The optional folder of corpora and ELMo files."""
    if "CHARCNN_TEST_DATA" not in os.environ:
        pytest.skip("CHARCNN_TEST_DATA is not set")
    return Path(os.environ["CHARCNN_TEST_DATA"])
