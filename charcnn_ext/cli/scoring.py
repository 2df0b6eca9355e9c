"""`charcnn evaluate` and `charcnn score`."""

import select
import sys
from dataclasses import dataclass
from typing import Annotated, Any

from tqdm import tqdm
from tyro.conf import Positional, arg

from charcnn_ext.cli.common import Flag, WithMixture, print_table, to_json
from charcnn_ext.inference import Evaluation, results
from charcnn_ext.inference.model import batches, text_lines

File = Positional[Annotated[str, arg(metavar="FILE")]]


@dataclass
class Evaluate(WithMixture):
    """Print a file's perplexity, token count and share of unknown words."""

    file: File
    """One sentence a line; - is standard input, ptb:valid and ptb:test the Penn Treebank."""
    by_frequency: Flag = False
    """Also for each band of the words' frequency in the training text."""
    json: Flag = False
    """Print one JSON object."""

    def run(self) -> None:
        model = self.load()
        if self.by_frequency and not model.vocabulary.counts.any():
            raise model.lacks("training counts for --by-frequency when it is read from ARPA")
        result = model.evaluate(self.file, encoding=self.encoding, progress=True)
        bands = result.by_frequency if self.by_frequency else {}
        if self.json:
            extra = {"by_frequency": {k: _fields(v) for k, v in bands.items()}} if bands else {}
            print(to_json(_fields(result) | extra))
            return
        print(f"perplexity  {result.perplexity:.2f}")
        print(f"tokens      {result.tokens}")
        print(f"unknown     {result.unknown} ({result.unknown_rate:.2%})")
        if bands:
            rows = [(k, str(v.tokens), f"{v.perplexity:.2f}") for k, v in bands.items()]
            print()
            print_table([("frequency", "tokens", "perplexity"), *rows], "<>>")


def _fields(result: Evaluation) -> dict[str, Any]:
    names = ("perplexity", "tokens", "unknown", "unknown_rate")
    return {name: getattr(result, name) for name in names}


@dataclass
class Score(WithMixture):
    """Print each line's natural log-probability, tokens and unknown words, separated by tabs."""

    file: File = "-"
    """One sentence a line; - is standard input."""
    per_token: Flag = False
    """Add each token and its log-probability."""
    json: Flag = False
    """Print a JSON object for each line."""

    def run(self) -> None:
        model = self.load()
        lines = text_lines(self.file, self.encoding)
        # On a terminal the results themselves show progress.
        hidden = sys.stdout.isatty() or None
        with tqdm(unit=" lines", delay=2, leave=False, disable=hidden) as bar:
            for batch in batches(lines, _input_stalled if self.file == "-" else bool):
                print("\n".join(map(self._row, model.iter_scores(batch))), flush=True)
                bar.update(len(batch))

    def _row(self, score: results.Score) -> str:
        if self.json:
            names = ["log_prob", "tokens", "unknown"] + [
                "words",
                "token_log_probs",
            ] * self.per_token
            return to_json({name: getattr(score, name) for name in names})
        row = f"{score.log_prob:.4f}\t{score.tokens}\t{score.unknown}"
        if self.per_token:
            pairs = zip(score.words, score.token_log_probs, strict=True)
            row += "\t" + " ".join(f"{word} {log_prob:.4f}" for word, log_prob in pairs)
        return row


def _input_stalled() -> bool:
    """Whether the writer has paused, as one does that waits for each answer."""
    try:
        return not select.select([sys.stdin], [], [], 0)[0]
    except OSError:  # not a file that the system can poll
        return False
