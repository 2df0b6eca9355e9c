import json
import random

import pytest

from charcnn_ext.training import configure, train

TINY = {
    "filters": (4, 4, 4),
    "char_dim": 4,
    "word_dim": 8,
    "hidden_size": 12,
    "batch_size": 4,
    "bptt": 8,
    "epochs": 2,
    "precision": "fp32",
    "device": "cpu",
}


def write_corpus(folder, seed=0):
    """About 600 training tokens, so 20 tiny batches, with some words that occur once."""
    draw = random.Random(seed)
    subjects, verbs = ["cat", "dog", "birds", "émile"], ["sees", "likes", "chased"]
    folder.mkdir(exist_ok=True)
    for split, count in {"train": 125, "valid": 30, "test": 20}.items():
        lines = []
        for _ in range(count):
            thing = draw.choice(subjects) if draw.random() < 0.9 else f"x{draw.randrange(9999)}"
            lines.append(f"the {draw.choice(subjects)} {draw.choice(verbs)} {thing}\n")
        (folder / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
    return folder


class Runs:
    """Tiny runs in a temporary folder, by name."""

    def __init__(self, root):
        self.root, self.data = root, write_corpus(root / "data")

    def other_data(self):
        return str(write_corpus(self.root / "other", seed=1))

    def options(self, name, **options):
        return TINY | {"data": str(self.data), "out": str(self.root / name)} | options

    def train(self, name="run", **options):
        return train(configure(**self.options(name, **options)))

    def flags(self, name="run", **options):
        flags = []
        for key, value in self.options(name, **options).items():
            values = value if isinstance(value, tuple) else () if value is True else (value,)
            flags += ["--" + key.replace("_", "-"), *map(str, values)]
        return flags

    def metrics(self, name="run"):
        return [
            json.loads(x) for x in (self.root / name / "metrics.jsonl").read_text().splitlines()
        ]

    def outcome(self, name):
        """All that must repeat: the best model's bytes and the metrics without their timings."""
        rows = [row | {"seconds": 0, "tokens_per_s": 0} for row in self.metrics(name)]
        return rows, (self.root / name / "model.safetensors").read_bytes()


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)
