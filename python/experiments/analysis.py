"""The paper's Table 6 and Figure 2, from the models of `run.py ptb`.

python python/experiments/analysis.py
"""

import argparse
import json
from pathlib import Path

from charcnn_ext import cli, load
from charcnn_ext.cli.arguments import one_line_errors

WORDS = ["while", "his", "you", "richard", "trading", "computer-aided", "misinformed", "looooook"]
RUNS = Path("runs/experiments")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--char-model", type=Path, default=RUNS / "ptb-char-large")
    parser.add_argument("--word-model", type=Path, default=RUNS / "ptb-word-small")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args(argv)
    chars, words = load(args.char_model), load(args.word_model)
    table = {
        word: {
            "word model": words.neighbors(word, 4) if words.has_vector(word) else [],
            "before the highway": chars.neighbors(word, 4, before_highway=True),
            "after the highway": chars.neighbors(word, 4),
        }
        for word in WORDS
    }
    args.results.mkdir(parents=True, exist_ok=True)
    (args.results / "neighbors.json").write_text(json.dumps(table) + "\n")
    cli.main(["plot", "ngrams", str(args.char_model), "--out", str(args.results / "ngrams.png")])

    print("| Word | Word model | Before the highway | After the highway |\n|---|---|---|---|")
    for word, columns in table.items():
        cells = (", ".join(neighbor for neighbor, _ in found) for found in columns.values())
        print("|", " | ".join([word, *cells]), "|")


if __name__ == "__main__":
    with one_line_errors():
        main()
