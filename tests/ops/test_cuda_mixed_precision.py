"""The CUDA kernels that run under autocast: padding, the loss and the resident LSTM."""

import contract
import pytest
import torch
import torch.nn.functional as F
from contract import results, strided

from charcnn_ext.nn import FullSoftmax, FusedLSTM
from charcnn_ext.ops import reference_backend
from charcnn_ext.ops.cross_entropy import target_log_probs
from charcnn_ext.ops.linear import linear
from charcnn_ext.ops.lstm import lstm_reference
from charcnn_ext.ops.resident_lstm import is_resident, resident_lstm

HALVES = [torch.bfloat16, torch.float16]


def assert_near(values, truths, share):
    for value, truth in zip(values, truths, strict=True):
        assert value.shape == truth.shape
        assert (value - truth).norm() <= share * truth.norm()


@pytest.mark.parametrize(
    ("shape", "outputs"), [((130, 13), 16), ((20, 7, 16), 5), ((3, 13), 5), ((128, 256), 9)]
)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_padding_changes_no_product(gpu_device, shape, outputs, has_bias, dtype, given):
    # Small integers, which half precision multiplies and adds exactly.
    sizes = [shape, (outputs, shape[-1]), (outputs,)][: 2 + has_bias]
    inputs = [torch.randint(-1, 2, size).to(gpu_device, given).requires_grad_() for size in sizes]
    grad = torch.randint(-1, 2, (*shape[:-1], outputs)).to(gpu_device, dtype)

    def run(function):
        with_gaps = [strided(x) for x in inputs]
        with torch.autocast(gpu_device, dtype):
            output = function(*with_gaps)
        return output, *torch.autograd.grad(output, inputs, grad)

    torch.testing.assert_close(run(linear), run(F.linear), rtol=0, atol=0)


@pytest.mark.parametrize("wanted", range(3))
def test_padding_with_one_gradient(gpu_device, wanted):
    inputs = [torch.randint(-1, 2, s).to(gpu_device).float() for s in ((130, 300), (7, 300), (7,))]
    inputs[wanted].requires_grad_()
    with torch.autocast(gpu_device, torch.bfloat16):
        sums = [function(*inputs).sum() for function in (linear, F.linear)]
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs[wanted]) for x in sums))


@pytest.mark.parametrize(("tokens", "classes"), [(0, 8), (3, 1), (5, 13), (4, 5001)])
@pytest.mark.parametrize("dtype", HALVES)
def test_cross_entropy(cuda_path, tokens, classes, dtype):
    targets = torch.randint(classes, (tokens,), device=contract.DEVICE)
    targets[:1], targets[1:2] = -1, classes - 1
    logits = (5 * torch.randn(tokens, classes + -classes % 8) + 100).to(dtype)
    logits[:, classes:], logits[:2, : classes // 2] = torch.nan, -torch.inf

    def plain(logits):
        return -F.cross_entropy(logits[:, :classes], targets, ignore_index=-1, reduction="none")

    ours = results(lambda x: target_log_probs(x, classes, targets), [logits], dtype)
    exact = results(plain, [logits], torch.float64)
    torch.testing.assert_close(ours[0], exact[0].float(), rtol=1e-5, atol=2e-5)
    assert_near(ours[1:], exact[1:], torch.finfo(dtype).eps)


@pytest.mark.parametrize("cuda_path", ["shim"], indirect=True)
@pytest.mark.parametrize("target", [-2, 5])
def test_cross_entropy_refuses_a_target_in_the_padding(cuda_path, target):
    with pytest.raises(RuntimeError, match="target out of range"):
        target_log_probs(torch.zeros(1, 8).bfloat16(), 5, torch.tensor([target]))


def test_full_softmax_under_autocast(gpu_device):
    layer, hidden = FullSoftmax(13, 301, device=gpu_device), torch.randn(9, 13, device=gpu_device)
    targets = torch.tensor([0, 300, -100, *range(6)], device=gpu_device)

    def run(mixed):
        with torch.autocast(gpu_device, torch.bfloat16, enabled=mixed):
            loss = layer.nll(hidden.requires_grad_(), targets, 0.5)
        return loss, *torch.autograd.grad(loss, [hidden, *layer.parameters()])

    assert_near(run(True), run(False), 2**-7)


def lstm_case(steps, batch, units):
    gates = torch.randn(steps, batch, 4 * units).bfloat16().float()
    inputs = [gates, *torch.randn(2, batch, units), torch.randn(4 * units, units) / units**0.5]
    return lambda gates, *rest: resident_lstm(*map(strided, (gates.bfloat16(), *rest))), inputs


def assert_lstm_is_close(*shape):
    function, inputs = lstm_case(*shape)
    exact = results(lambda gates, *rest: lstm_reference(gates, None, *rest), inputs, torch.float64)
    ours = results(function, inputs, torch.float32)
    assert_near(ours, exact, 2**-7)
    return function, inputs, ours


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 0, 5), (6, 11, 16), (3, 9, 17), (4, 3, 43), (2, 1, 259)]
)
def test_resident_lstm(cuda_path, shape):
    assert_lstm_is_close(*shape)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_path", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    "shape", [(35, 20, 650), (35, 100, 300), (200, 16, 1024), (9, 64, 200), (5, 300, 650)]
)
def test_resident_lstm_repeats_its_bits_on_a_full_gpu(cuda_path, shape):
    function, inputs, first = assert_lstm_is_close(*shape)
    assert all(map(torch.equal, first, results(function, inputs, torch.float32)))


def test_resident_lstm_passes_nan_on_without_hanging(cuda_path):
    function, inputs = lstm_case(3, 2, 20)
    inputs[1][1] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # every bit set
    output, _, grad_gates, *_ = results(function, inputs, torch.float32)
    for value in (output, grad_gates):
        assert value[:, 1].isnan().all()
        assert value[:, 0].isfinite().all()


@pytest.mark.parametrize("dtype", HALVES)
def test_lstm_module_under_autocast(gpu_device, dtype):
    sizes = (9, 20, 4, 3) if gpu_device == "cpu" else (525, 300, 35, 20)
    module = FusedLSTM(*sizes[:2], 2, device=gpu_device)
    rows = torch.randn(7, sizes[0], device=gpu_device, requires_grad=True)
    index = torch.randint(7, sizes[2:], device=gpu_device)

    def run():
        output, state = module(rows, index=index)
        grads = torch.autograd.grad(output.square().sum(), [rows, *module.parameters()])
        return output, *state, *grads

    with reference_backend():
        exact = run()
    with torch.autocast(gpu_device, dtype):
        assert is_resident(module.weight_hh_l0, sizes[3]) == (dtype == torch.bfloat16)
        assert not is_resident(module.weight_hh_l0, 10_000)
        assert_near(run(), exact, 0.01)


@pytest.mark.gpu
def test_compile_under_autocast():
    lstm, output = FusedLSTM(9, 20, device="cuda"), FullSoftmax(20, 301, device="cuda")
    x, targets = torch.randn(30, 5, 9, device="cuda"), torch.randint(301, (30, 5), device="cuda")

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            return output.nll(lstm(x)[0], targets)

    parameters = [*lstm.parameters(), *output.parameters()]
    compiled = torch.compile(loss, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(), parameters) for f in (compiled, loss)))
