"""From text to a Kneser-Ney ARPA file, which is the job of KenLM's lmplz."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

import pytest


@pytest.mark.parametrize(("name", "order"), [("ptb", 5), ("de-10m", 4)])
def test_train_and_export(benchmark, tmp_path, name, order):
    """Both commands, with their start-up, evaluation and saving."""

    def commands():
        out, charcnn = Path(mkdtemp(dir=tmp_path)) / "run", [sys.executable, "-m", "charcnn_ext"]
        options = ["--model", "ngram", "--order", str(order), "--data", data, "--out", out]
        subprocess.run([*charcnn, "train", *options], check=True)
        subprocess.run([*charcnn, "export", out, "--out", tmp_path / "model.arpa"], check=True)

    data = name if name == "ptb" else Path(os.environ.get("CHARCNN_TEST_DATA", ""), "corpora", name)
    if name != "ptb" and not data.is_dir():
        pytest.skip(f"CHARCNN_TEST_DATA has no corpora/{name}")
    benchmark.pedantic(commands, rounds=3 if name == "ptb" else 1)
    benchmark.extra_info.update(seconds=benchmark.stats.stats.median)
