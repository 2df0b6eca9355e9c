import pytest
import torch
from contract import assert_errs_like_plain, strided
from torch import nn

from charcnn_ext.nn import FusedLSTM

pytestmark = pytest.mark.usefixtures("cpu_path")


def case(layers=2, steps=4, batch=3, units=19):
    module = FusedLSTM(7, units, layers).requires_grad_(False)
    return module, torch.randn(steps, batch, 7), tuple(torch.randn(2, layers, batch, units))


def flat(result):
    return result[0], *result[1]


def by_torch(module, x, state, dtype=torch.float64):
    plain = nn.LSTM(module.input_size, module.hidden_size, module.num_layers, dtype=dtype)
    plain.requires_grad_(False).load_state_dict(module.state_dict())
    return flat(plain(x.to(dtype), state and tuple(part.to(dtype) for part in state)))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (2, 1, 1, 300), (3, 2, 3, 17), (2, 5, 53, 21), (4, 9, 1, 64)]
)
@pytest.mark.parametrize("threads", [1, 3])
def test_values(shape, threads, set_threads):
    set_threads(threads)
    module, x, state = case(*shape)
    exact, plain = (by_torch(module, x, state, dtype) for dtype in (torch.float64, torch.float32))
    ours = flat(module(strided(x), tuple(map(strided, state))))
    assert_errs_like_plain(ours, plain, exact)

    module, rows = module.double(), x.double().flatten(0, 1)
    index = torch.randint(len(rows), x.shape[:2])
    expected = by_torch(module, rows[index], None)
    ours = flat(module(rows, index=strided(index)))
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("batch", [0, 1, 20])
def test_the_bits_are_those_of_training(bf16, batch):
    module, x, state = case(3, batch=batch)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        frozen, trained = module(x, state), module.requires_grad_()(x, state)
    torch.testing.assert_close(frozen, trained, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    module, x, state = case(3)
    module, x, state = module.to(dtype), x.to(dtype), tuple(part.to(dtype) for part in state)
    for value, truth in zip(flat(module(x, state)), by_torch(module, x, state), strict=True):
        assert value.dtype == dtype
        assert (value - truth).norm() <= torch.finfo(dtype).eps * truth.norm()


@pytest.mark.parametrize("leaf", range(11))
def test_any_one_tensor_can_have_a_gradient(leaf):
    module, x, state = case()
    tensor = [x, *state, *module.parameters()][leaf].requires_grad_()
    (alone,) = torch.autograd.grad(module(x, state)[0].sum(), tensor)
    (among_all,) = torch.autograd.grad(module.requires_grad_()(x, state)[0].sum(), tensor)
    torch.testing.assert_close(alone, among_all)


@pytest.mark.parametrize("kind", ["dropout", "weight_dropout"])
def test_dropout_acts_without_gradients(kind):
    module, x, state = case()
    expected = module(x, state)[0]
    setattr(module, kind, 0.5)
    assert not torch.allclose(module(x, state)[0], expected, atol=1e-3)
    assert torch.equal(module.eval()(x, state)[0], expected)


@pytest.mark.parametrize("name", ["weight_hh_l0", "weight_ih_l1", "weight_hh_l1", "bias_hh_l1"])
def test_a_weight_of_another_size_is_refused(name):
    module, x, state = case()
    getattr(module, name).data = getattr(module, name)[1:]
    with pytest.raises(ValueError, match="expected"):
        module(x, state)


def test_an_index_out_of_range_is_refused():
    with pytest.raises(IndexError, match="expected 0 to 1, received 2"):
        case()[0](torch.randn(2, 7), index=torch.tensor([[2]]))
