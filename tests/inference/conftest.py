import functools
import random

import pytest
import torch

from charcnn_ext.cli import main
from charcnn_ext.models.saved import load_model, save_weights

SMALL = "--hidden-size 12 --word-dim 8 --filters 3 4 5 --batch-size 4 --bptt 10 --device cpu"
KINDS = {
    "char": f"--lowercase {SMALL}",
    "spelling": f"--spell-rare --softmax hierarchical {SMALL}",
    "word": f"--model word-small {SMALL}",
    "morph": f"--model morph-small --spell-rare {SMALL}",
    "window": f"--model window {SMALL}",
    "rnn": f"--model rnn {SMALL}",
    "ngram": "--model ngram --order 3",
}
PARTS = [
    ["the cat", "the dog", "a café", "the well-fed cats", "my well-bred dogs"],
    ["sat on", "saw", "chased", "looked at", "cooked"],
    ["the mat", "a bird", "the birds", "a look"],
]


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("text"), random.Random(0)
    for split, size in {"train": 150, "valid": 30, "test": 30}.items():
        lines = [" ".join(map(rng.choice, PARTS)) for _ in range(size)]
        lines += [f"the {split}ing cat", f"a {split}ed bird sat"]
        (folder / f"{split}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """The folder of a briefly trained model of some kind."""

    @functools.cache
    def train(kind, noise=0.5):
        out = tmp_path_factory.mktemp(kind) / "run"
        options = KINDS[kind].split() + ["--epochs", "2"] * (kind != "ngram")
        main(["train", "--data", str(data), "--out", str(out), *options])
        if kind != "ngram" and noise:
            # So little training leaves the context without effect, which would hide mistakes.
            model, generator = load_model(out)[0], torch.Generator().manual_seed(0)
            for weight in model.parameters():
                weight.data += (
                    noise * torch.randn(weight.shape, generator=generator) * (weight != 0)
                )
            save_weights(out, model)
        return out

    return train


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param
