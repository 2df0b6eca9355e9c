"""The GPU's step: on a GPU, and on the CPU with the shim's kernels and a stand-in for the graph."""

import copy
from unittest import mock

import numpy as np
import pytest
import shim
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from charcnn_ext.models.config import Dropouts
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.ops import reference_backend
from charcnn_ext.text import Alphabet, Streams, TextOptions, Vocabulary
from charcnn_ext.training import configure, feeding, graph
from charcnn_ext.training.evaluation import Evaluation
from charcnn_ext.training.optimizers import OPTIMIZERS
from charcnn_ext.training.step import Step
from charcnn_ext.training.world import join_world

WORDS = ["</s>", "<unk>", *(f"w{number}" for number in range(38))]


def streams():
    """Seven batches, of which the last is partly ignored."""
    ids = np.random.default_rng(0).integers(-30, 40, size=95, dtype=np.int32)
    return Streams(ids.clip(0), 40, 3, 5)  # with enough lines to shuffle


@pytest.mark.parametrize("device_bytes", [1, 600, feeding.DEVICE_BYTES])
def test_fixed_tensors_hold_each_batch(device_bytes, monkeypatch):
    monkeypatch.setattr(feeding, "DEVICE_BYTES", device_bytes)
    monkeypatch.setattr(feeding, "_TOKENS_AT_ONCE", 40)
    monkeypatch.setattr(feeding, "_WORDS_MULTIPLE", 1)
    text = streams()
    batches = feeding.DeviceBatches(text, torch.device("cpu"))
    index, targets = batches.index, batches.targets
    for number in [4, 5, 6, 0, 1, 2, 3]:
        batches.select(number)
        assert np.array_equal(batches.words[index], text[number][0])
        assert np.array_equal(targets, text[number][1])
        assert index.max() + 1 == len(np.unique(text[number][0]))


def traced(work):
    """Like a graph, a trace fixes every tensor and Python number, and refuses to read a value."""
    recorded = []

    def call():
        if recorded:
            recorded[0]()
        else:
            recorded.append(make_fx(work)())

    return call


def build(softmax):
    config = configure(filters=(4, 4), char_dim=4, hidden_size=6, softmax=softmax, num_clusters=5)
    vocabulary = Vocabulary(WORDS, np.ones(len(WORDS), dtype=np.int64))
    lexicon = Lexicon(TextOptions(), vocabulary, Alphabet.from_words(WORDS))
    model = LanguageModel(config.network, lexicon, Dropouts(0.0, activation_penalty=1.0, tying=0.3))
    model.initialize(0.3)
    return model, config.optimization


def new_step(model, options, optimizer, device="cpu", bf16=False):
    model = copy.deepcopy(model).to(device)
    features = model.encoder.features(WORDS).to(device)
    return Step(model, features, streams(), OPTIMIZERS[optimizer](model, options), bf16)


def trained(step, lr):
    """The losses, the state and the weights after a falling rate and the start of a new epoch."""
    losses = []
    for number, batch in enumerate([3, 4, 5, 6, 0, 1]):
        if batch == 0:
            step.feeder.shuffle((0, 2))
            for part in step.state:
                part.zero_()
        step(batch, lr / (number + 1))
        for part in step.state:
            part.detach_()  # a trace, unlike a graph, runs under autograd
        losses.append(step.loss_sum.float())
        step.loss_sum.zero_()
    return [
        x.detach().cpu() for x in (torch.stack(losses), *step.state, *step.network.parameters())
    ]


@pytest.mark.parametrize("softmax", ["full", "hierarchical"])
@pytest.mark.parametrize("device_bytes", [1, feeding.DEVICE_BYTES])
def test_replayed_step_trains_like_the_plain_one(cuda_path, softmax, device_bytes, monkeypatch):
    monkeypatch.setattr(feeding, "DEVICE_BYTES", device_bytes)
    monkeypatch.setattr(feeding, "_WORDS_MULTIPLE", 1)  # so that a later batch needs more room
    model, options = build(softmax)
    with reference_backend():
        expected = trained(new_step(model, options, "sgd"), 0.5)
    if cuda_path == "gpu":
        step = new_step(model, options, "sgd", "cuda")
    else:
        shim.act_as_gpu(monkeypatch)
        step = new_step(model, options, "sgd")
        step.feeder.keep_on_device(traced)
    torch.testing.assert_close(trained(step, 0.5), expected)


@pytest.mark.parametrize("softmax", ["full", "hierarchical"])
def test_replayed_evaluation_follows_the_weights(gpu_device, softmax):
    model, _ = build(softmax)

    def evaluated(device, replayer=None):
        placed = copy.deepcopy(model).to(device)
        features = placed.encoder.features(WORDS).to(device)
        evaluate = Evaluation(placed, features, streams(), join_world(device))
        if replayer:
            evaluate.feeder.keep_on_device(replayer)
        first = evaluate()
        placed.output.weight.detach().mul_(2)
        return [(torch.tensor(ppl), start.cpu()) for ppl, start in (first, evaluate())]

    with reference_backend():
        expected = evaluated("cpu")
    replayer = traced if gpu_device == "cpu" else None
    torch.testing.assert_close(evaluated(gpu_device, replayer), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_graph_in_mixed_precision(optimizer):
    model, options = build("hierarchical")
    replayed, eager = (new_step(model, options, optimizer, "cuda", bf16=True) for _ in range(2))
    eager.feeder.keep_on_device(None)
    losses = [trained(step, 0.01)[0] for step in (replayed, eager)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"recipe": "tuned", "input_dropout": 0.1, "word_dropout": 0.05, "weight_dropout": 0.1}],
    ids=["paper", "tuned"],
)
@pytest.mark.filterwarnings("error:RNN module weights")
def test_training_picks_the_gpu(runs, options):
    result = runs.train(device="auto", precision="auto", **options)
    assert result.device == "cuda"
    assert result.test_ppl == pytest.approx(runs.train("cpu", **options).test_ppl, rel=0.1)


def test_each_call_does_the_work_once(monkeypatch):
    cuda = mock.MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    events = []
    cuda.graph.return_value.__enter__.side_effect = lambda: events.append("begin")
    cuda.graph.return_value.__exit__.side_effect = lambda *_: events.append("end")
    cuda.CUDAGraph.return_value.replay = lambda: events.append("replay")
    replayed = graph.Replayed(lambda: events.append("work"))
    for _ in range(5):
        replayed()
    assert events == ["work"] * 3 + ["begin", "work", "end", "replay", "replay"]
