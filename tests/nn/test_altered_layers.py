"""Pruning, hooks, adapters and quantised weights act on the modules as they do on torch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from subjects import SUBJECTS, results, words
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from charcnn_ext import FusedCharCNN
from charcnn_ext.nn import FusedLSTM

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")

LAYERS = ["embedding", "convs.1", "highway.layers.1", "projection"]


class Adapter(nn.Module):
    """Like PEFT's wrappers, it shows the weights of the layer that it adds to."""

    def __init__(self, base):
        super().__init__()
        self.base, self.gain = base, nn.Parameter(torch.tensor(0.5))

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) * (1 + self.gain)


def hooked(register, hook):
    def alter(layer):
        getattr(layer, register)(hook)
        return layer

    return alter


def patched(layer):
    forward = layer.forward
    layer.forward = lambda x: forward(x).sin()
    return layer


def pruned(layer):
    return prune.custom_from_mask(layer, "weight", layer.weight > 0)


WEIGHTS = {
    "pruned": pruned,
    "weight_norm": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "spectral_norm": nn.utils.spectral_norm,
    "parametrization": lambda layer: parametrizations.weight_norm(layer, dim=None),
}
CALLS = {
    "adapter": Adapter,
    "patched": patched,
    "forward_hook": hooked("register_forward_hook", lambda _, __, y: y - y.mean(0)),
    "pre_hook": hooked("register_forward_pre_hook", lambda _, xs: xs[0].roll(1, 0)),
    "backward_hook": hooked("register_full_backward_pre_hook", lambda _, gs: (gs[0] * 3,)),
}


def encoder(alter, path):
    torch.manual_seed(0)
    module = FusedCharCNN(11, 4, [(1, 3), (4, 5)], highway_layers=2, output_dim=6)
    module.set_submodule(path, alter(module.get_submodule(path)))
    return module


def by_calls(module):
    def call(ids):
        x = module.embedding(ids).transpose(1, 2)
        x = torch.cat([conv(x).max(2).values for conv in module.convs], 1).tanh()
        for layer in module.highway.layers:
            hidden, gate = layer(x).chunk(2, 1)
            x = torch.lerp(x, hidden.relu(), gate.sigmoid())
        return module.projection(x)

    return call


@torch.no_grad()
def shrink(module):
    for parameter in module.parameters():
        parameter.mul_(0.9)


def our_ops(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name for event in profile.events() if event.name.startswith("charcnn::")}


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("path", LAYERS)
@pytest.mark.parametrize("change", WEIGHTS | CALLS)
def test_an_altered_layer_takes_effect(change, path):
    ours, twin = (encoder((WEIGHTS | CALLS)[change], path) for _ in range(2))
    for ids in (words(30, 7), words(1, 7), words(30, 5)):
        assert_close(results(ours, [ids]), results(twin, [ids], by_calls(twin)))
        shrink(ours), shrink(twin)


@pytest.mark.parametrize("change", WEIGHTS)
def test_computed_weights_keep_the_kernels(change):
    module = encoder(WEIGHTS[change], "convs.1")
    WEIGHTS[change](module.highway.layers[0])
    ids = words(30, 7)
    assert our_ops(lambda: module(ids)) == our_ops(lambda: encoder(lambda x: x, "convs.1")(ids))


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        ("embedding", lambda: nn.Embedding(11, 4, max_norm=0.5)),
        ("embedding", lambda: nn.Embedding(11, 4, scale_grad_by_freq=True)),
        ("embedding", lambda: nn.Embedding(11, 4, sparse=True)),
        ("convs.1", lambda: nn.Conv1d(4, 5, 4, stride=2)),
        ("convs.1", lambda: nn.Conv1d(4, 5, 4, dilation=2)),
        ("convs.1", lambda: nn.Conv1d(4, 5, 4, padding=1)),
        ("projection", lambda: nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6))),
    ],
)
def test_a_replaced_layer_keeps_its_settings(path, layer):
    ours, twin = (encoder(lambda _: layer(), path).double() for _ in range(2))
    ids = words(30, 7)
    assert_close(results(ours, [ids]), results(twin, [ids], by_calls(twin)))


@pytest.mark.parametrize("length", [1, 3, 7])
@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": None},
        {"padding_idx": None, "conv_padding": 1},
        {"mask_padding": True},
        {"mask_padding": True, "conv_padding": 1, "activation": "relu"},
    ],
)
def test_called_layers_pad_and_mask_as_the_kernels_do(options, length):
    module, ids = FusedCharCNN(11, 4, [(1, 3), (5, 5)], **options), words(30, length)
    expected = results(module, [ids])
    module.embedding = nn.Sequential(module.embedding)
    assert_close(results(module, [ids]), expected)


def test_masking_refuses_an_embedding_without_padding():
    module = FusedCharCNN(11, mask_padding=True)
    module.embedding = nn.Embedding(11, 15)
    with pytest.raises(ValueError, match="padding_idx to mask"):
        module(words(3, 7))


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("path", ["embedding", "convs.0", "highway"])
def test_a_hook_sees_every_word_once_for_each_time_that_it_occurs(path, layers):
    module, seen = FusedCharCNN(11, highway_layers=layers), []
    module.get_submodule(path).register_forward_hook(lambda _, __, y: seen.append(len(y)))
    module(words(6, 5, 7))
    assert seen == [30]


@pytest.mark.parametrize("path", ["embedding", "convs.1", "highway.layers.1"])
@pytest.mark.parametrize("change", ["pruned", "adapter", "forward_hook"])
def test_an_altered_layer_is_compiled(change, path):
    torch.compiler.reset()
    module, ids = encoder((WEIGHTS | CALLS)[change], path), words(30, 7)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    results(module, [ids], compiled)
    shrink(module)
    assert_close(results(module, [ids], compiled), results(module, [ids], by_calls(module)))


def test_an_adapter_is_exported():
    module, ids = encoder(Adapter, "convs.1"), words(30, 7)
    assert_close(torch.export.export(module, (ids,)).module()(ids), by_calls(module)(ids))


METHODS = {
    "forward": lambda layer, hidden, target: layer(hidden, target),
    "nll": lambda layer, hidden, target: layer.nll(hidden, target),
    "target_log_prob": lambda layer, hidden, target: layer.target_log_prob(hidden, target),
    "log_prob": lambda layer, hidden, _: layer.log_prob(hidden),
    "topk": lambda layer, hidden, _: layer.topk(hidden, 2),
    "predict": lambda layer, hidden, _: layer.predict(hidden),
    "sample": lambda layer, hidden, _: layer.sample(hidden, torch.Generator().manual_seed(0)),
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["full_softmax", "hierarchical_softmax"])
def test_every_method_of_a_pruned_softmax_reads_its_present_weight(name, method, gradients):
    layer, inputs = SUBJECTS[name].build(), SUBJECTS[name].inputs(5, 7)
    plain = copy.deepcopy(layer)
    pruned(layer)
    with torch.no_grad():
        layer.weight_orig.mul_(-20)
        plain.weight.copy_(layer.weight_orig * layer.weight_mask)
    with torch.set_grad_enabled(gradients):
        assert_close(METHODS[method](layer, *inputs), METHODS[method](plain, *inputs))


class Rounded(torch.Tensor):
    """Like torchao's weights, it wraps other data and supports little more than F.linear."""

    def __new__(cls, data):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, data.shape)
        wrapper.stored = data.half()
        return wrapper

    def __tensor_flatten__(self):
        return ["stored"], None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            args = tree_map_only(cls, lambda x: x.stored.float(), args)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.detach.default:
            raise NotImplementedError(op)
        return cls(args[0].stored)


@pytest.mark.parametrize("path", ["highway.layers.1", "projection"])
def test_a_quantised_weight_runs_its_own_product(path):
    def quantise(layer):
        layer.weight = nn.Parameter(Rounded(layer.weight.detach()), requires_grad=False)
        return layer

    module, ids = encoder(quantise, path), words(30, 7)
    assert_close(module(ids), by_calls(module)(ids))


def test_the_lstm_refuses_layouts_that_only_its_base_class_has():
    lstm = FusedLSTM(4, 5)
    with pytest.raises(TypeError, match="received PackedSequence"):
        lstm(nn.utils.rnn.pack_sequence([torch.randn(3, 4)]))
    lstm.batch_first = True
    with pytest.raises(ValueError, match="batch_first"):
        lstm(torch.randn(3, 2, 4))
