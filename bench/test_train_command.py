"""The train command as a user runs it: its start-up, and its own report of its speed."""

import json
import subprocess
import sys
import time

import pytest

# Leaves as the first step begins.
FIRST_STEP = """
import os, sys
from charcnn_ext.cli.train import main
from charcnn_ext.training.step import Step
Step.__call__ = lambda *arguments: os._exit(0)
main(sys.argv[1:])
"""


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def test_start_up(benchmark, tmp_path):
    def measure():
        importing = min(seconds("-c", "import os, torch; os._exit(0)") for _ in range(3))
        starting = min(seconds("-c", FIRST_STEP, "--out", tmp_path / run) for run in "abc")
        benchmark.extra_info.update(import_torch_s=importing, first_step_s=starting)

    benchmark.pedantic(measure)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tokens_per_second(benchmark, tmp_path, precision):
    flags = "--max-steps", 150, "--precision", precision, "--out", tmp_path / "run"
    benchmark.pedantic(seconds, ("-m", "charcnn_ext.train", *flags))
    row = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    benchmark.extra_info["tokens_per_s"] = row["tokens_per_s"]
