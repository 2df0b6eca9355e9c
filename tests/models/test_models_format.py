import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from charcnn_ext import load
from charcnn_ext.errors import CharCNNError

# Saved by release 0.1. Every later release must give these scores: never regenerate them.
FORMAT_1 = Path(__file__).parent / "format1"
SENTENCES = ["The cat sees émile", "the dog chased x12 ☃", ""]
SCORES = {
    "char": [-7.04987, -36.63869, -4.22911],
    "morph-rnn": [-25.81028, -34.48785, -4.99546],
    "char-word-window": [-26.03145, -34.60065, -4.47426],
    "ngram": [-24.41286, -26.36574, -6.44453],
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1 / "char", tmp_path / "model")


def refusal(folder):
    with pytest.raises(CharCNNError) as error:
        load(folder)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("name", SCORES)
def test_format_1_always_gives_the_same_scores(name):
    scores = [score.log_prob for score in load(FORMAT_1 / name).score(SENTENCES)]
    assert scores == pytest.approx(SCORES[name], abs=1e-4)


@pytest.mark.parametrize("name", ["config.json", "vocabulary.json", "model.safetensors"])
def test_a_truncated_or_missing_file(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size - 10)
    assert f"{name} is damaged" in refusal(folder)
    (folder / name).unlink()
    assert f"has no {name}" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        (
            "config",
            lambda c: c.update(format_version=2),
            "format 2, and this release reads up to 1",
        ),
        ("config", lambda c: c.pop("kind"), "no entry 'kind'"),
        ("config", lambda c: c["model"].update(hidden_size=10**7), "parameters, but it has"),
        ("config", lambda c: c["model"].update(hidden_size=5), "size mismatch"),
        ("config", lambda c: c["model"].update(hidden_size="6"), "hidden_size cannot be '6'"),
        ("config", lambda c: c["model"].update(context="gru"), "context cannot be 'gru'"),
        ("vocabulary", lambda v: v["words"].append("cat"), "repeats no word"),
        ("vocabulary", lambda v: (v["words"].pop(), v["counts"].pop()), "expected shape"),
        ("vocabulary", lambda v: v["alphabet"].update(width=10**9), "width of 3 to 65"),
    ],
)
def test_a_description_that_does_not_fit(folder, name, edit, cause):
    path = folder / f"{name}.json"
    content = json.loads(path.read_bytes())
    edit(content)
    path.write_text(json.dumps(content))
    assert cause in refusal(folder)


@pytest.mark.parametrize("cluster", [-1, 1000])
def test_cluster_ids_are_checked(folder, cluster):
    weights = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    weights["output.clusters"] = np.r_[weights["output.clusters"][:-1], cluster]
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    assert "cluster" in refusal(folder)
