"""The convolution alone, and with the highway: forward and backward, fp32."""

import peers
import pytest
import texts
import torch
import torch.nn.functional as F
from harness import backward, compare, peak_bytes

from charcnn_ext import FusedCharCNN

FILTERS = {
    "small": [(width, 25 * width) for width in range(1, 7)],
    "large": [(width, min(200, 50 * width)) for width in range(1, 8)],
    "elmo": list(enumerate([32, 32, 64, 128, 256, 512, 1024], 1)),
}


def batches(text, length):
    spellings = F.pad(texts.spellings(), (0, length - texts.spellings().shape[1]))
    if text == "all-distinct":
        return [spellings[torch.randperm(len(spellings))[:700]] for _ in range(64)]
    if text in ("no-padding", "5000-characters"):
        return list(torch.randint(1, 50 if text == "no-padding" else 5000, (64, 700, length)))
    shape = {"700": (20, 35), "7000": (200, 35), "sentence": (1, 10)}[text]
    return [spellings[words] for words in texts.word_batches("ptb", *shape)]


def sides(shape, text, highway_layers=0):
    ids = batches(text, 50 if shape == "elmo" else 21)
    options = {"char_dim": 16, "activation": "relu"} if shape == "elmo" else {}
    num_chars = max(int(batch.max()) for batch in ids) + 1
    module = FusedCharCNN(
        num_chars, filters=FILTERS[shape], highway_layers=highway_layers, **options
    )
    grad = torch.randn(*ids[0].shape[:-1], module.output_dim)
    parameters = list(module.parameters())

    def side(encode):
        return lambda call: backward(encode(ids[call % len(ids)]), grad, parameters)

    plain = peers.encoders(module)
    shared = peers.sharing_words(plain["eager channels-last"])
    return {name: side(f) for name, f in (plain | {"ours": module, "unique": shared}).items()}


def one_side(shape, name):
    return sides(shape, "700")[name]


def run(benchmark, *case, **options):
    plain = sides(*case)
    ours, unique = plain.pop("ours"), plain.pop("unique")
    # Rounding can move a max to another window, or a ReLU across 0, and a gradient with it.
    compare(benchmark, ours, plain, others={"unique": unique}, tolerance=5e-3, **options)


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        *((shape, "700") for shape in FILTERS),
        *(("small", text) for text in ("all-distinct", "no-padding", "5000-characters")),
        ("small", "7000"),
        ("small", "sentence"),
    ],
)
def test_conv(benchmark, shape, text):
    run(benchmark, shape, text, rounds=7, calls=2 if shape == "elmo" or text == "7000" else 8)


@pytest.mark.parametrize("text", ["700", "sentence"])
def test_large_encoder(benchmark, text):
    run(benchmark, "large", text, 2, rounds=7, calls=3)


@pytest.mark.parametrize("shape", ["small", "elmo"])
def test_conv_memory(benchmark, shape):
    def measure():
        for name in ("ours", "eager", "eager channels-last"):
            benchmark.extra_info[f"{name} MB"] = peak_bytes(__name__, "one_side", shape, name) / 1e6

    benchmark.pedantic(measure)
