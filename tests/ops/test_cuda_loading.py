"""How a CUDA tensor finds its kernels, with stand-ins for the GPU."""

import contextlib
import re
import warnings
from types import SimpleNamespace

import pytest
import shim
import torch

from charcnn_ext.ops import dispatch, native, reference_backend


def on_gpu(index=0, dtype=torch.float32):
    device = torch.device("cuda", index)
    return SimpleNamespace(is_cpu=False, is_cuda=True, dtype=dtype, device=device)


@pytest.fixture(autouse=True)
def _no_gpu_seen_yet(monkeypatch):
    monkeypatch.setattr(native, "_cuda_obstacles", {})
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())


def test_without_the_kernels_there_is_one_warning(monkeypatch):
    monkeypatch.setattr(native, "is_built", lambda backend: backend != "cuda")
    with pytest.warns(RuntimeWarning, match="not built.*nvcc.*pip install") as seen:
        assert not any(dispatch.uses_kernels(on_gpu(index), cuda=True) for index in (0, 0, 1))
    assert len(seen) == 1


def test_which_tensors_get_the_kernels(monkeypatch):
    monkeypatch.setattr(native, "cuda_obstacle", lambda device: "")
    with warnings.catch_warnings(action="error"):
        assert dispatch.uses_kernels(on_gpu(), cuda=True)
        assert dispatch.uses_kernels(on_gpu(dtype=torch.bfloat16), cuda=True)
        assert not dispatch.uses_kernels(on_gpu(dtype=torch.float64), cuda=True)
        assert not dispatch.uses_kernels(on_gpu())
        with reference_backend():
            assert not dispatch.uses_kernels(on_gpu(), cuda=True)


def test_the_compiler_takes_the_answer_as_a_constant(monkeypatch):
    monkeypatch.setattr(native, "is_built", lambda backend: backend != "cuda")

    @torch.compile(fullgraph=True, backend="eager")
    def function(x):
        return x + 1 if native.runs_on_gpu(0) else x - 1

    with pytest.warns(RuntimeWarning, match="not built"):
        assert function(torch.zeros(())) == -1


@pytest.mark.skipif(not native.is_built("cuda"), reason="the CUDA kernels are not built")
class TestBuiltModule:
    def test_architectures_are_listed(self):
        built = native.describe()["cuda_built"]
        assert built
        assert all(re.fullmatch(r"(sm|compute)_\d+[af]?", name) for name in built)

    @pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
    def test_a_missing_driver_or_card_is_reported(self):
        with pytest.warns(RuntimeWarning, match="CUDA says: .*(driver|device).*ARCH_LIST"):
            assert not dispatch.uses_kernels(on_gpu(), cuda=True)

    def test_host_memory_is_refused(self):
        x = torch.ones(1, 1)
        with pytest.raises(ValueError, match="one device, received one on cpu"):
            native.cuda().highway_forward((1, False, 0, False, None), ((x, x, "relu", False), x))


def test_launch_passes_the_stream_and_a_workspace(monkeypatch):
    """The code that calls the real module, run on the shim's."""
    seen = []

    def kernel(context, arguments):
        seen.append((context[2], context[4](64) % 16))
        shim.launch("highway_forward", arguments)

    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    monkeypatch.setattr(native, "cuda", lambda: SimpleNamespace(highway_forward=kernel))
    x, output = torch.ones(1, 1), torch.empty(1, 1)
    arguments = (x, torch.zeros(1, 2), "relu", False), output
    native._launch_on_gpu("highway_forward", x.device, arguments)
    assert seen == [(7, 0)]
    assert output == 0.5
