"""Rescore a speech recogniser's n-best lists with a language model.

    python python/examples/rescore_nbest.py MODEL [NBEST]

MODEL is a run's folder or an ARPA file. Each line of NBEST is an utterance's name, the
recogniser's natural-log score and a hypothesis, separated by tabs, with an utterance's lines
together. Without NBEST, a few made-up lists in the style of the Penn Treebank are used.
"""

import argparse
from collections.abc import Iterable, Iterator
from itertools import groupby, tee

from charcnn_ext import load
from charcnn_ext.inference import Model
from charcnn_ext.text import read_lines

SAMPLE = """\
first\t-10.1\tthe stock market clothes lower
first\t-10.9\tthe stock market closed lower
first\t-11.4\tthe stalk market closed lower
second\t-7.2\tinterest rates rows last weak
second\t-7.9\tinterest rates rose last weak
second\t-8.3\tinterest rates rose last week
third\t-5.0\tthe company said it will cell the unit
third\t-5.2\tthe company said it will sehl the unit
third\t-5.6\tthe company said it will sell the unit
"""


def parse(lines: Iterable[str]) -> Iterator[tuple[str, float, str]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                name, score, *text = line.lstrip("\ufeff").split(maxsplit=2)
                yield name, float(score), "".join(text).strip()
            except ValueError:
                raise ValueError(f"line {number}: expected name, score and hypothesis") from None


def rescore(
    lm: Model, lines: Iterable[str], lm_weight: float, word_bonus: float
) -> Iterator[tuple[str, str]]:
    """The best hypothesis of each utterance. The lists stream through, so any size will do."""
    rows, again = tee(parse(lines))
    scores = lm.iter_scores(text for _, _, text in again)
    totals = (
        (name, score + lm_weight * result.log_prob + word_bonus * result.tokens, text)
        for (name, score, text), result in zip(rows, scores, strict=True)
    )
    for name, hypotheses in groupby(totals, key=lambda row: row[0]):
        yield name, max(hypotheses, key=lambda row: row[1])[2]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("nbest", nargs="?")
    parser.add_argument("--lm-weight", type=float, default=1.0)
    parser.add_argument("--word-bonus", type=float, default=0.0, help="offsets a bias to brevity")
    options = parser.parse_args()
    lines = read_lines(options.nbest) if options.nbest else SAMPLE.splitlines()
    try:
        lm = load(options.model)
        for name, text in rescore(lm, lines, options.lm_weight, options.word_bonus):
            print(f"{name}\t{text}")
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
