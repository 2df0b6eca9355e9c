import pytest
import torch

from charcnn_ext.ops import clip_gradients, reference_backend, sgd_step


def with_gradients():
    """Parameters with dense, sparse, repeated-row sparse and no gradients, and dense twins."""
    shapes = [(700, 130), (5,), (3, 4, 5), (50, 7), (50, 7), (2,)]
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for parameter in ours[:3]:
        parameter.grad = torch.randn_like(parameter)
    for parameter, rows in zip(ours[3:5], ([1, 4, 49], [9, 2, 9]), strict=True):
        rows = torch.nn.functional.embedding(torch.tensor(rows), parameter, sparse=True)
        rows.square().sum().backward()
    twins = [torch.nn.Parameter(parameter.detach().double()) for parameter in ours]
    for twin, parameter in zip(twins[:5], ours, strict=False):
        twin.grad = parameter.grad.to_dense().double()
    return ours, twins


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("max_norm", [5.0, 1e6])
@pytest.mark.parametrize("threads", [1, 3])
def test_step_matches_torch(cpu_path, reference, max_norm, threads, set_threads):
    set_threads(threads)
    ours, twins = with_gradients()
    expected_norm = torch.nn.utils.clip_grad_norm_(twins, max_norm)
    with reference_backend(reference):
        torch.testing.assert_close(sgd_step(ours, 0.5, max_norm), expected_norm.float())
    expected = [twin if twin.grad is None else twin - 0.5 * twin.grad for twin in twins]
    torch.testing.assert_close(ours, [x.float() for x in expected], allow_subclasses=True)
    assert all(parameter.grad is None for parameter in ours)


def test_clipping_matches_torch(cpu_path):
    ours, twins = with_gradients()
    torch.nn.utils.clip_grad_norm_(twins, 5)
    clip_gradients(ours, 5)
    for parameter, twin in zip(ours[:5], twins, strict=False):
        torch.testing.assert_close(parameter.grad.to_dense(), twin.grad.float())


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_gradient_leaves_the_weights(cpu_path, reference, bad):
    ours, twins = with_gradients()
    ours[1].grad[2] = bad
    with reference_backend(reference):
        assert not sgd_step(ours, 1.0, 5.0).isfinite()
    assert all(torch.equal(p.double(), twin) for p, twin in zip(ours, twins, strict=True))


def dense_gradients(device):
    """More tensors than one launch takes, of no, one and several chunks, and their twins."""
    shapes = [(70, 130), (0,), (4096,), (3, 4, 5), *[(3,)] * 70, (5000,)]
    ours = [torch.randn(shape, device=device) for shape in shapes]
    twins = [x.double() for x in ours]
    for parameter, twin in zip(ours, twins, strict=True):
        parameter.grad = torch.randn_like(parameter)
        twin.grad = parameter.grad.double()
    return ours, twins


@pytest.mark.parametrize("max_norm", [5.0, torch.inf])
def test_gpu_step_and_clipping_match_torch(gpu_device, max_norm):
    ours, twins = dense_gradients(gpu_device)
    norm = torch.nn.utils.clip_grad_norm_(twins, max_norm).float()
    torch.testing.assert_close(sgd_step(ours, 0.5, max_norm), norm)
    torch.testing.assert_close(ours, [(twin - 0.5 * twin.grad).float() for twin in twins])

    ours, twins = dense_gradients(gpu_device)
    norm = torch.nn.utils.clip_grad_norm_(twins, max_norm).float()
    torch.testing.assert_close(clip_gradients(ours, max_norm), norm)
    torch.testing.assert_close([x.grad for x in ours], [x.grad.float() for x in twins])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_gpu_step_skips_a_non_finite_gradient(gpu_device, bad):
    ours, twins = dense_gradients(gpu_device)
    ours[-1].grad[2] = bad
    assert not sgd_step(ours, 1.0, 5.0).isfinite()
    assert all(torch.equal(p.double(), twin) for p, twin in zip(ours, twins, strict=True))
