"""The trainer's whole step by the paper's recipe: batching, forward, backward, clip, update."""

import copy
import dataclasses
from dataclasses import dataclass

import peers
import pytest
import texts
import torch
import torch.nn.functional as F
from harness import compare, peak_bytes
from torch import nn

from charcnn_ext.models.config import Dropouts
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.ops import retain_freed_memory
from charcnn_ext.text import Alphabet, Streams, TextOptions, Vocabulary
from charcnn_ext.training import design
from charcnn_ext.training.optimizers import SGD
from charcnn_ext.training.recipes import configure
from charcnn_ext.training.step import Step

LR = 0.1


@dataclass
class Setup:
    model: LanguageModel
    features: torch.Tensor
    streams: Streams


def build(preset, text="ptb", batch=20, dropout=0.5):
    """The model that the train command would build."""
    config, corpus = configure(model=preset), texts.corpus(text)
    network = design.choose_softmax(config.network, len(corpus.vocabulary))
    clusters = None
    if network.softmax == "hierarchical":
        method = config.optimization.clustering
        clusters = design.build_clusters(method, network.num_clusters, corpus)
        network = dataclasses.replace(network, num_clusters=int(clusters.max()) + 1)
    return assemble(network, corpus.vocabulary, clusters, texts.streams(text, batch), dropout)


def assemble(network, vocabulary, clusters, streams, dropout=0.5):
    lexicon = Lexicon(TextOptions(), vocabulary, Alphabet.from_words(vocabulary.words))
    model = LanguageModel(network, lexicon, Dropouts(dropout), clusters, sparse=True)
    model.initialize(0.05)
    return Setup(model, model.encoder.features(vocabulary.words), streams)


def fused_side(setup, bf16):
    model = copy.deepcopy(setup.model)
    step = Step(model, setup.features, setup.streams, SGD(model, configure().optimization), bf16)

    def call(number):
        step.loss_sum.zero_()
        step(number, LR)
        return step.loss_sum / setup.streams.width

    return call


def plain_side(setup, bf16, *, compiled, shared=False):
    """nn.LSTM and fused SGD; `compiled` also compiles the highway and the loss."""
    model = copy.deepcopy(setup.model)
    chars, highway, output = model.encoder.chars, model.encoder.highway, model.output
    lstm = nn.LSTM(chars.output_dim, output.in_features, 2, dropout=model.dropouts.dropout)
    lstm.load_state_dict(model.context.state_dict())
    maybe_compile = torch.compile(dynamic=shared) if compiled else lambda function: function
    run_highway = maybe_compile(peers.highway)
    if model.config.softmax == "hierarchical":
        nll = output = peers.TwoLevelSoftmax(output)
    else:
        nll = maybe_compile(
            lambda hidden, targets: F.cross_entropy(
                F.linear(hidden, output.weight, output.bias), targets, reduction="sum"
            )
        )

    def encode(ids):
        return run_highway(highway, peers.conv_channels_last(chars, ids))

    encode_batch = peers.sharing_words(encode) if shared else encode
    parameters = [p for part in (chars, highway, lstm, output) for p in part.parameters()]
    optimizer = torch.optim.SGD(parameters, LR, fused=True)
    spellings, state = setup.features.long(), None

    def call(number):
        nonlocal state
        inputs, targets = map(torch.from_numpy, setup.streams[number])
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            hidden, state = lstm(encode_batch(spellings[inputs]), state)
            hidden = F.dropout(hidden, model.dropouts.dropout).flatten(0, 1)
            loss = nll(hidden, targets.flatten()) / inputs.shape[1]
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        state = tuple(part.detach() for part in state)
        return loss

    return call


def matrix_flops(setup):
    """The step's products, forward and backward, with each distinct word computed once."""
    config, output = setup.model.config, setup.model.output
    batches = [torch.from_numpy(setup.streams[number][0]) for number in range(20)]
    tokens, distinct = batches[0].numel(), sum(len(ids.unique()) for ids in batches) / 20
    vector, hidden, classes = config.vector_size, config.hidden_size, output.num_classes
    if config.softmax == "hierarchical":
        targets = output.clusters[torch.cat(batches)]
        classes = output.num_clusters + float(output.clusters.bincount()[targets].float().mean())
    per_word = 2 * config.highway_layers * vector**2 + 4 * hidden * vector
    return 6 * (distinct * per_word + tokens * (12 * hidden + classes) * hidden)


def run(benchmark, setup, precision, **options):
    bf16 = precision == "bf16"
    retain_freed_memory()  # as the trainer does; the peers gain from it too
    compare(
        benchmark,
        fused_side(setup, bf16),
        {
            "eager": plain_side(setup, bf16, compiled=False),
            "compiled": plain_side(setup, bf16, compiled=True),
        },
        others={"unique": plain_side(setup, bf16, compiled=True, shared=True)},
        flops=matrix_flops(setup),
        bf16=bf16,
        tolerance=5e-3,  # the dropout masks differ
        **options,
    )


def one_side(preset, name):
    setup = build(preset)
    if name == "ours":
        return fused_side(setup, False)
    return plain_side(setup, False, compiled=name == "compiled")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("preset", ["char-small", "char-large"])
def test_step(benchmark, preset, precision):
    run(benchmark, build(preset), precision, rounds=7, calls=4 if preset == "char-small" else 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_hierarchical_step(benchmark, precision):
    run(benchmark, build("char-small", "de-10m", 100), precision, rounds=7)


def test_ten_times_the_vocabulary(benchmark):
    """Both sides are ours, on Zipf-distributed text. The ratio is the growth in time."""

    def side(size):
        frequencies = 1 / torch.arange(1, size + 1).double()
        ids = torch.multinomial(frequencies, 400_000, replacement=True).int().numpy()
        words = ["</s>", "<unk>", *(f"w{number}" for number in range(2, size))]
        vocabulary = Vocabulary(words, (frequencies * 1e7).long().numpy())
        network = design.choose_softmax(configure().network, size)
        clusters = torch.arange(size) * network.num_clusters // size
        streams = Streams(ids, size, 100, 35)
        return fused_side(assemble(network, vocabulary, clusters, streams), False)

    retain_freed_memory()
    compare(benchmark, side(110_880), {"1,108,800 words": side(1_108_800)}, tolerance=None)


@pytest.mark.parametrize("preset", ["char-small", "char-large"])
def test_step_memory(benchmark, preset):
    def measure():
        # The step drops its gradients, which do not count.
        gradients = 4 * sum(p.numel() for p in build(preset).model.parameters())
        for name in ("ours", "eager", "compiled"):
            peak = peak_bytes(__name__, "one_side", preset, name)
            benchmark.extra_info[f"{name} MB"] = (peak - gradients) / 1e6

    benchmark.pedantic(measure)
