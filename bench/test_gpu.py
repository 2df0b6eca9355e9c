"""The CUDA kernels and the training step, forward and backward, under bfloat16 autocast.

Every side that can be captured replays as a CUDA graph, unless its name says "no graph".
"""

import copy
import gc

import peers
import pytest
import texts
import torch
import torch.nn.functional as F
from harness import backward, compare
from test_char_conv import FILTERS
from test_training_step import LR, build, fused_side
from torch import nn

from charcnn_ext import FusedCharCNN, FusedHighway, HierarchicalSoftmax
from charcnn_ext.ops import native
from charcnn_ext.ops.cudnn_lstm import padded_lstm
from charcnn_ext.training.graph import Replayed

DEVICE = "cuda"
# Only the outputs are compared: in bfloat16 a peer's max often moves, and its gradient with it.
TOLERANCE = 2e-2


@pytest.fixture(autouse=True)
def _gpu(benchmark, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    assert not native.cuda_obstacle(0)
    benchmark.extra_info["device"] = torch.cuda.get_device_name()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    yield
    gc.collect()
    torch.cuda.empty_cache()


def mixed():
    return torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False)


def side(function, batches, graph=True):
    """Runs function(batch) on each batch in turn, copied into one fixed tensor."""
    fixed, result = batches[0].clone(), []

    def work():
        result[:] = [function(fixed).detach()]

    run = Replayed(work) if graph else work

    def call(number):
        with torch.no_grad():
            fixed.copy_(batches[number % len(batches)])
        run()
        return result

    return call


def both_passes(forward, grad, module):
    def run(batch):
        batch = batch.detach().requires_grad_(batch.is_floating_point())
        with mixed():
            output = forward(batch)
        return backward(output, grad[output.dtype], module.parameters())[0]

    return run


def output_gradients(*shape):
    grad = torch.randn(shape, device=DEVICE)
    return {torch.float32: grad, torch.bfloat16: grad.bfloat16()}


def run_module(benchmark, module, plain, batches, grad):
    ours, eager = (both_passes(f, grad, module) for f in (module, plain["eager"]))
    compare(
        benchmark,
        side(ours, batches),
        {name: side(both_passes(f, grad, module), batches) for name, f in plain.items()},
        others={
            "ours, no graph": side(ours, batches, graph=False),
            "eager, no graph": side(eager, batches, graph=False),
        },
        rounds=7,
        calls=10 if len(grad[torch.float32].flatten(0, -2)) < 10_000 else 2,
        tolerance=TOLERANCE,
    )


@pytest.mark.parametrize("tokens", [700, 25_000])
@pytest.mark.parametrize("shape", ["large", "elmo"])
def test_conv(benchmark, shape, tokens):
    spellings = texts.spellings()
    spellings = F.pad(spellings, (0, (50 if shape == "elmo" else 21) - spellings.shape[1]))
    text = texts.streams("ptb", tokens // 25, 25)
    batches = [spellings[text[number][0]].to(DEVICE) for number in range(8)]
    options = {"num_chars": int(spellings.max()) + 1}
    if shape == "elmo":
        options = {"num_chars": 262, "char_dim": 16, "activation": "relu"}
    module = FusedCharCNN(filters=FILTERS[shape], device=DEVICE, **options)
    grad = output_gradients(*batches[0].shape[:-1], module.output_dim)
    run_module(benchmark, module, peers.encoders(module), batches, grad)


@pytest.mark.parametrize("rows", [700, 25_000])
def test_highway(benchmark, rows):
    module, compiled = FusedHighway(1100, device=DEVICE), torch.compile(peers.highway)
    plain = {"eager": lambda x: peers.highway(module, x), "compiled": lambda x: compiled(module, x)}
    batches = torch.randn(4, rows, 1100, device=DEVICE, dtype=torch.bfloat16)
    run_module(benchmark, module, plain, batches, output_gradients(rows, 1100))


@pytest.mark.parametrize("clustering", ["counts", "random"])
@pytest.mark.parametrize("words", [110_000, 800_000])
def test_hierarchical_softmax(benchmark, words, clustering):
    """On Zipf-distributed targets. No side is a graph, since both peers wait for the device."""
    tokens, counts = 3500, 1 / torch.arange(1, words + 1).double()
    targets = torch.multinomial(counts, 8 * tokens, replacement=True).view(8, tokens).to(DEVICE)
    hidden = torch.randn(tokens, 650, device=DEVICE, requires_grad=True)
    module = HierarchicalSoftmax(
        650, words, counts=counts if clustering == "counts" else None, device=DEVICE
    )
    looped = peers.TwoLevelSoftmax(module)
    adaptive = nn.AdaptiveLogSoftmaxWithLoss(650, words, [2000, 10000], 4.0, device=DEVICE)

    def loss_side(layer, loss):
        inputs = [hidden, *layer.parameters()]
        return side(lambda target: backward(mixed()(loss)(target), None, inputs)[0], targets, False)

    def adaptive_loss(target):
        # Wholly in bfloat16, which spares it the casts and the float32 softmax of autocast.
        with torch.autocast(DEVICE, enabled=False):
            return adaptive(hidden.bfloat16(), target).loss

    compare(
        benchmark,
        loss_side(module, lambda target: module(hidden, target).loss),
        {"loop": loss_side(looped, lambda target: looped(hidden, target) / tokens)},
        others={"adaptive": loss_side(adaptive.bfloat16(), adaptive_loss)},
        rounds=7,
        calls=3,
        tolerance=TOLERANCE,
    )


def plain_step(setup, tuned):
    """Eager with nn.LSTM; or, `tuned`, compiled, padded like ours and replayed as a graph."""
    model = copy.deepcopy(setup.model)
    chars, output, rate = model.encoder.chars, model.output, model.dropouts.dropout
    lstm = model.context
    lstm.flatten_parameters()
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, LR, fused=True)
    spellings, state = setup.features.long(), torch.stack(model.zero_state(setup.streams.width))
    maybe_compile = torch.compile if tuned else lambda function: function

    @maybe_compile
    def encode(words):
        return peers.highway(model.encoder.highway, peers.conv(chars, spellings[words]))

    @maybe_compile
    def nll(hidden, targets):
        logits = F.linear(F.dropout(hidden, rate), output.weight, output.bias)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    def recur(x):
        if not tuned:
            x, (hidden, cell) = nn.LSTM.forward(lstm, x, tuple(state))
            return x, torch.stack([hidden.float(), cell.float()])
        ends = []
        for layer, weights in enumerate(lstm.all_weights):
            x, cell = padded_lstm(F.dropout(x, rate) if layer else x, *state[:, layer], weights)
            ends.append(torch.stack([x[-1], cell]))
        return x, torch.stack(ends, 1)

    def train(batch):
        with mixed():
            hidden, end = recur(encode(batch[0]))
            loss = nll(hidden, batch[1]) / setup.streams.width
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        state.copy_(end.detach())
        return loss

    batches = [torch.stack([*map(torch.from_numpy, setup.streams[n])]) for n in range(256)]
    return side(train, torch.stack(batches).to(DEVICE), graph=tuned)


def test_step(benchmark):
    setup = build("char-large")
    setup.model.to(DEVICE)
    setup.features = setup.features.to(DEVICE)
    sides = {"compiled": plain_step(setup, True), "eager, no graph": plain_step(setup, False)}
    compare(benchmark, fused_side(setup, True), sides, rounds=9, calls=20, tolerance=TOLERANCE)
