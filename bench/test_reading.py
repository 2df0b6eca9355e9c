"""Reading a corpus: words a second and peak memory at 1M, 10M and 100M tokens.

The text is de-10m's where CHARCNN_TEST_DATA has it, or else the Penn Treebank, cut or repeated.
"""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from charcnn_ext.text import ptb_lines, read_lines

# A process of its own, so that the peak memory is this corpus's alone.
READ = """
import json, re, sys, time
from pathlib import Path
from charcnn_ext.text import TextOptions, load_corpus
start = time.perf_counter()
corpus = load_corpus(sys.argv[1], TextOptions(*map(int, sys.argv[2:])))
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1000
print(json.dumps({"seconds": seconds, "peak_mb": peak, "types": len(corpus.types)}))
"""


@pytest.fixture(scope="module")
def lines():
    german = Path(os.environ.get("CHARCNN_TEST_DATA", "."), "corpora/de-10m/train.txt.xz")
    source = read_lines(german) if german.exists() else ptb_lines("train")
    return [(line.rstrip("\n").encode(), len(line.split())) for line in source]


@pytest.mark.parametrize(
    ("millions", "form"),
    [(1, "lines"), (10, "lines"), (100, "lines"), (10, "one line"), (10, "raw prose")],
)
def test_reading(benchmark, tmp_path, lines, millions, form):
    path, words = tmp_path / "text.txt", 0
    with path.open("wb") as file:
        for line, count in itertools.cycle(lines):
            file.write(line + (b" " if form == "one line" else b"\n"))
            if (words := words + count) >= millions * 1e6:
                break
    command = [sys.executable, "-c", READ, str(path), *(["1", "1"] if form == "raw prose" else [])]
    figures = json.loads(benchmark.pedantic(subprocess.check_output, (command,), rounds=1))
    path.unlink()
    benchmark.extra_info.update(figures, million_words_per_s=words / figures["seconds"] / 1e6)
