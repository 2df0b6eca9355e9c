"""The contract that every op is tested against: its plain-PyTorch reference in float64."""

import torch

from charcnn_ext.ops import reference_backend

DEVICE = "cpu"  # where the kernels under test run; the fixtures set it


def strided(x):
    """The same values, not contiguous."""
    return torch.stack([x, x], -1)[..., 0]


def results(function, inputs, dtype, device=None):
    """The outputs, then each input's gradient under fixed random output gradients; on the CPU."""
    leaves = [x.detach().to(device or DEVICE, dtype).requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    grads = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    return [x.detach().to_dense().cpu() for x in (*outputs, *grads)]


def error(value, exact):
    return float((value.double() - exact).abs().max()) if exact.numel() else 0.0


def assert_matches_reference(function, inputs):
    """float64 agrees to rounding; float32 errs by a small multiple of what plain torch does."""
    inputs = [x.float() for x in inputs]
    with reference_backend():
        exact = results(function, inputs, torch.float64)
        plain = results(function, inputs, torch.float32)
    torch.testing.assert_close(
        results(function, inputs, torch.float64), exact, rtol=1e-10, atol=1e-10
    )
    assert_errs_like_plain(results(function, inputs, torch.float32), plain, exact)


def assert_errs_like_plain(ours, plain, exact):
    """Our float32 results, plain torch's, and the float64 ones."""
    for value, theirs, truth in zip(ours, plain, exact, strict=True):
        assert value.shape == truth.shape
        assert value.dtype == torch.float32
        size = max(1.0, error(torch.zeros_like(truth), truth))
        assert error(value, truth) <= 4 * error(theirs, truth) + 2e-6 * size


def assert_bf16_is_close(function, inputs):
    """Under autocast each result is within bfloat16's rounding, relative to its norm."""
    with reference_backend():
        exact = results(function, inputs, torch.float64)
    with torch.autocast("cpu", torch.bfloat16):
        ours = results(function, inputs, torch.float32)
    for value, truth in zip(ours, exact, strict=True):
        assert (value - truth).norm() <= 2**-7 * truth.norm()


def assert_half_is_close(function, inputs, dtype):
    """Half-precision data with float32 sums: each result is within rounding of its norm."""
    inputs = [x.to(dtype) for x in inputs]
    with reference_backend():  # on the CPU: racecheck corrupts torch's embedding gradient
        exact = results(function, inputs, torch.float64, "cpu")
    ours = results(function, inputs, dtype)
    assert all(grad.dtype == dtype for grad in ours[-len(inputs) :])
    for value, truth in zip(ours, exact, strict=True):
        assert (value - truth).norm() <= torch.finfo(dtype).eps * truth.norm()


def assert_half_weight_is_read_in_place(function, inputs, weight, dtype):
    """Results are the float32 ones, rounded once, and no copy of `inputs[weight]` is made."""
    inputs = [x.to(dtype) for x in inputs]
    ours = results(function, inputs, dtype)

    # The output gradients are drawn in the outputs' type, so those must be rounded alike.
    def widened(*xs):
        outputs = function(*(x.float() for x in xs))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return tuple(y.to(like.dtype) for y, like in zip(outputs, ours, strict=False))

    torch.testing.assert_close(ours, results(widened, inputs, dtype), rtol=0, atol=0)
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*inputs)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert copied
    assert list(inputs[weight].shape) not in copied


def assert_threads_agree(function, inputs, set_threads):
    """Any thread count gives the same values, and each gives the same bits every time."""
    set_threads(1)
    serial = results(function, inputs, torch.float64)
    for threads in (2, 3, 16):
        set_threads(threads)
        torch.testing.assert_close(
            results(function, inputs, torch.float64), serial, rtol=1e-10, atol=1e-10
        )
        first, second = (results(function, inputs, torch.float32) for _ in range(2))
        assert all(map(torch.equal, first, second))


def assert_gradcheck(function, inputs):
    assert torch.autograd.gradcheck(function, [x.double().requires_grad_() for x in inputs])


def assert_nan_like_reference(function, inputs):
    with reference_backend():
        expected = results(function, inputs, torch.float32)[0]
    assert expected.isnan().any()
    assert not expected.isnan().all()
    torch.testing.assert_close(
        results(function, inputs, torch.float32)[0], expected, equal_nan=True
    )
