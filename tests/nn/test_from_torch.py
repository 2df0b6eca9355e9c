import originals
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from charcnn_ext import FusedCharCNN, FusedHighway


def convert(embedding=None, convs=None, **options):
    embedding = nn.Embedding(9, 4) if embedding is None else embedding
    convs = nn.Conv1d(4, 6, 3) if convs is None else convs
    return FusedCharCNN.from_torch(embedding, convs, activation="tanh", **options)


def highway_layer(paired):
    return nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)]) if paired else nn.Linear(6, 12)


def run_highway(layers, x, gate, gate_first):
    for layer in layers:
        paired = isinstance(layer, nn.ModuleList)
        halves = [half(x) for half in layer] if paired else layer(x).chunk(2, -1)
        hidden, logits = halves[::-1] if gate_first else halves
        ends = (x, hidden.tanh()) if gate == "transform" else (hidden.tanh(), x)
        x = torch.lerp(*ends, logits.sigmoid())
    return x


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("gate", ["transform", "carry"])
def test_highway_layouts_in_and_out(paired, gate_first, gate):
    layout, x = {"gate": gate, "gate_first": gate_first}, torch.randn(3, 5, 6)
    layers = [highway_layer(paired), highway_layer(paired)]
    fused = FusedHighway.from_torch(layers, activation="tanh", **layout)
    assert_close(fused(x), run_highway(layers, x, **layout))

    another = FusedHighway(6, 2, activation="tanh", gate="carry")
    another.to_torch(layers, **layout)
    assert_close(run_highway(layers, x, **layout), another(x))


@pytest.mark.parametrize(("image", "length_axis"), [((0, 1, 2, 3), 0), ((0, 1, 3, 2), 1)])
def test_square_kernels_need_length_axis(image, length_axis):
    original = originals.Port(image, [(4, originals.FEATURES)])
    with pytest.raises(ValueError, match="square, so pass length_axis"):
        original.swap()
    fused = FusedCharCNN.from_torch(**original.layers(), activation="tanh", length_axis=length_axis)
    ids = original.ids()
    assert_close(fused(ids), original(ids))


@pytest.mark.parametrize(("padding", "expected"), [("same", 2), ("valid", 0)])
def test_padding_by_name(padding, expected):
    assert convert(convs=nn.Conv1d(4, 6, 5, padding=padding)).conv_padding == expected


def test_padding_idx_for_an_embedding_without_one():
    original = originals.CnnEncoder()
    options = {"activation": "relu", "padding_idx": 0, "mask_padding": True}
    ids = original.ids()
    assert_close(FusedCharCNN.from_torch(**original.layers(), **options)(ids), original(ids))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_keeps_device_dtype_mode_and_frozen_parameters(device, mode):
    original = originals.Port().to(device, torch.bfloat16).eval()
    frozen = [original.convs[1].weight, original.fc1.bias, original.fc2.bias]
    for parameter in frozen:
        parameter.requires_grad_(False)
    with mode():
        fused = original.swap()
    assert {(p.device.type, p.dtype) for p in fused.parameters()} == {(device, torch.bfloat16)}
    assert not any(module.training for module in fused.modules())
    names = [name for name, parameter in fused.named_parameters() if not parameter.requires_grad]
    assert names == ["convs.1.weight", "highway.layers.0.bias"]


def test_copies_the_weights_and_draws_no_random_numbers():
    original = originals.Fairseq()
    before = torch.get_rng_state()
    fused = original.swap()
    assert torch.equal(torch.get_rng_state(), before)
    assert not {p.data_ptr() for p in fused.parameters()} & {
        p.data_ptr() for p in original.parameters()
    }


def test_missing_biases_stay_missing():
    fused = convert(convs=nn.Conv1d(4, 6, 3, bias=False), projection=nn.Linear(6, 2, bias=False))
    fused.reset_parameters()
    assert list(fused.state_dict()) == ["embedding.weight", "convs.0.weight", "projection.weight"]


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


SHARED = nn.Linear(6, 6)


def pair(second):
    return {"highway": [(nn.Linear(6, 6), second)], "gate": "carry"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"embedding": nn.Embedding(9, 4, max_norm=1)}, "expected max_norm=None, received 1"),
        ({"embedding": nn.Embedding(9, 4, scale_grad_by_freq=True)}, "scale_grad_by_freq=False"),
        ({"embedding": nn.Embedding(9, 4, sparse=True)}, "sparse=False"),
        ({"embedding": nn.Embedding(9, 4).double()}, "one dtype and device"),
        ({"embedding": torch.ones(9)}, r"\(num_chars, char_dim\), received \(9,\)"),
        ({"embedding": Scaled(9, 4)}, "expected a plain nn.Embedding, received .*Scaled"),
        ({"convs": []}, "at least one"),
        ({"convs": nn.Sequential(nn.Conv1d(4, 6, 3), nn.ReLU())}, "convs.1: .* received .*ReLU"),
        ({"convs": nn.Conv1d(4, 6, 3, stride=2)}, "expected stride 1"),
        ({"convs": nn.Conv1d(4, 6, 3, dilation=2)}, "expected dilation"),
        ({"convs": nn.Conv1d(4, 6, 3, groups=2)}, "expected groups=1"),
        ({"convs": nn.Conv1d(5, 6, 3)}, "expected in_channels=4, received 5"),
        ({"convs": nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect")}, "padding_mode"),
        ({"convs": nn.Conv1d(4, 6, 2, padding="same")}, "equal padding on both sides"),
        ({"convs": [nn.Conv1d(4, 6, w, padding=w // 2) for w in (3, 5)]}, r"received \[1, 2\]"),
        ({"convs": nn.Conv2d(1, 6, (3, 2))}, "spans char_dim 4"),
        ({"convs": nn.Conv2d(1, 6, (3, 4), padding=1)}, "padded only along the word"),
        ({"convs": nn.Conv2d(1, 6, (3, 4), stride=(2, 1))}, "expected stride 1"),
        ({"convs": nn.Conv2d(1, 6, (3, 4)), "length_axis": 1}, "length_axis 1"),
        ({"convs": parametrizations.weight_norm(nn.Conv1d(4, 6, 3))}, "parametrization"),
        ({"convs": prune.identity(nn.Conv1d(4, 6, 3), "weight")}, "forward hook"),
        ({"highway": nn.Linear(6, 12)}, "gate: expected one of"),
        ({"highway": nn.Linear(5, 10), "gate": "carry"}, r"\(12, 6\), received \(10, 5\)"),
        ({"highway": [nn.Linear(6, 6)] * 2, "gate": "carry"}, r"\[\(hidden, gate\)\]"),
        (pair(nn.Linear(6, 6, bias=False)), "both to have one or neither"),
        (pair(nn.Linear(6, 6).requires_grad_(False)), "both halves frozen or neither"),
        (
            {"highway": [(SHARED, nn.Linear(6, 6)), (SHARED, nn.Linear(6, 6))], "gate": "carry"},
            "layers.1.weight: expected both halves tied",
        ),
        ({"projection": nn.Linear(7, 2)}, r"projection.weight: .* \(2, 6\), received \(2, 7\)"),
        ({"mask_padding": True}, "expected a padding_idx"),
    ],
)
def test_refuses_what_would_give_other_numbers(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"highway": ()}, "highway.layers.0.weight"),
        ({"gate": None}, "gate: expected one of"),
        ({"projection": nn.Linear(26, 8, bias=False)}, "projection.bias"),
        ({"projection": nn.Linear(26, 9)}, r"\(8, 26\), received \(9, 26\)"),
        ({"convs": nn.Conv1d(4, 4, 1, padding=1)}, "expected padding 0, received 1"),
    ],
)
def test_to_torch_writes_nothing_unless_all_fits(change, message):
    destination = originals.Fairseq()
    before = {key: tensor.clone() for key, tensor in destination.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        originals.Fairseq().swap().to_torch(**destination.layers() | change)
    assert_close(destination.state_dict(), before, rtol=0, atol=0)


def test_tied_layers_stay_tied():
    layer, x = nn.Linear(6, 12), torch.randn(5, 6)
    module = FusedHighway.from_torch([layer, layer], gate="transform")
    module(x).sum().backward()
    for _ in range(2):
        hidden, gate = layer(x).chunk(2, 1)
        x = torch.lerp(x, hidden.relu(), gate.sigmoid())
    x.sum().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (module, layer)))
