"""Whole encoders of other projects' shapes, on real text, in fp32."""

from functools import cache

import peers
import pytest
import texts
import torch
import torch.nn.functional as F
from harness import backward, compare, peak_bytes

from charcnn_ext import Alphabet, FusedCharCNN, char_ids

ELMO_FILTERS = list(enumerate([32, 32, 64, 128, 256, 512, 1024], 1))


def word_lists(batch, steps):
    words = texts.corpus().vocabulary.words
    batches = texts.word_batches("ptb", batch, steps)
    return [[[words[i] for i in row] for row in ids.T.tolist()] for ids in batches]


def elmo(batch=20, steps=35):
    options = {"activation": "relu", "padding_idx": None, "gate": "carry"}
    module = FusedCharCNN(262, 16, ELMO_FILTERS, highway_layers=2, output_dim=512, **options)
    return module, [char_ids(sentences, "elmo") for sentences in word_lists(batch, steps)]


def tagger(dropout=0.0):
    """NCRF++'s encoder on ten sentences, padded to the batch's longest sentence and word."""
    words = texts.corpus().vocabulary.words
    text = " ".join(words[i] for ids in texts.word_batches("ptb", 1, 300) for i in ids.flatten())
    sentences = [sentence.split() for sentence in text.split("</s>")]
    alphabet, batches = Alphabet.from_words(words), []
    for start in range(0, 80, 10):
        ids = char_ids(sentences[start : start + 10], alphabet)
        batches.append(ids[..., : int(ids.count_nonzero(2).max())].contiguous())
    options = {"activation": None, "padding_idx": None, "conv_padding": 1, "char_dropout": dropout}
    return FusedCharCNN(len(alphabet), 30, [(3, 50)], **options), batches


def plain_taggers(module):
    conv = module.convs[0]

    def embed(ids):
        return F.dropout(module.embedding(ids.flatten(0, 1)), module.char_dropout).transpose(1, 2)

    def eager(ids):
        return conv(embed(ids)).max(2).values.unflatten(0, ids.shape[:2])

    def channels_last(ids):
        weight = conv.weight.unsqueeze(2)
        windows = F.conv2d(embed(ids).unsqueeze(2), weight, conv.bias, padding=(0, 1))
        return F.max_pool2d(windows, (1, windows.shape[3])).view(*ids.shape[:2], -1)

    compiled = torch.compile(eager, dynamic=True)  # training still compiles once for each length
    return {"eager": eager, "eager channels-last": channels_last, "compiled": compiled}


def as_side(encode, module, batches, training):
    parameters = list(module.parameters())
    grad = cache(lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(0)))

    def side(call):
        with torch.set_grad_enabled(training):
            output = encode(batches[call % len(batches)])
        return backward(output, grad(output.shape), parameters) if training else output

    for ids in batches:
        grad((*ids.shape[:-1], module.output_dim))
    return side


def run(benchmark, module, batches, plain, training, **options):
    """Under `ratios`, "ours compiled" is the time under torch.compile over the time without."""
    others = {
        "ours compiled": torch.compile(module, fullgraph=True, dynamic=True),
        "unique": peers.sharing_words(lambda ids: plain["eager channels-last"](ids[None])[0]),
    }
    if module.char_dropout:
        del others["unique"]
    ours = as_side(module, module, batches, training)
    plain_sides, other_sides = (
        {name: as_side(encode, module, batches, training) for name, encode in group.items()}
        for group in (plain, others)
    )
    compare(benchmark, ours, plain_sides, others=other_sides, **options)


@pytest.mark.parametrize("mode", ["training", "inference"])
@pytest.mark.parametrize("tokens", [700, 20])
def test_elmo(benchmark, mode, tokens):
    module, batches = elmo(20, 35) if tokens == 700 else elmo(1, 20)
    distinct = sum(len(ids.flatten(0, 1).unique(dim=0)) for ids in batches) / len(batches)
    products = sum(p.numel() for p in module.parameters() if p.dim() == 2)
    flops = (6 if mode == "training" else 2) * distinct * products
    # Rounding can move a max to another window, or a ReLU across 0, and a gradient with it.
    options = {"flops": flops, "rounds": 7, "tolerance": 5e-3}
    run(benchmark, module, batches, peers.encoders(module), mode == "training", **options)


@pytest.mark.parametrize("mode", ["training", "inference", "dropout"])
def test_tagger(benchmark, mode):
    module, batches = tagger(0.5 * (mode == "dropout"))
    options = {"calls": 32, "rounds": 8, "tolerance": None if mode == "dropout" else 5e-3}
    run(benchmark, module, batches, plain_taggers(module), mode != "inference", **options)


def elmo_side(name, training):
    module, batches = elmo()
    encoders = peers.encoders(module) | {"ours": module}
    return as_side(encoders[name], module, batches, training)


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_elmo_memory(benchmark, mode):
    def measure():
        for name in ("ours", "eager", "eager channels-last", "compiled"):
            peak = peak_bytes(__name__, "elmo_side", name, mode == "training")
            benchmark.extra_info[f"{name} MB"] = peak / 1e6

    benchmark.pedantic(measure)


def test_char_ids(benchmark):
    batches = word_lists(20, 35)

    def spell(word):
        body = [byte + 1 for byte in word.encode()[:48]]
        return [259, *body, 260] + [261] * (48 - len(body))

    def plain(call):
        return torch.tensor([list(map(spell, sentence)) for sentence in batches[call % 64]])

    compare(benchmark, lambda call: char_ids(batches[call % 64], "elmo"), {"lists": plain}, calls=8)
