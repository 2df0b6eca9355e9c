"""Train a language model."""

import argparse
import contextlib
import dataclasses
import json
import typing
from collections.abc import Sequence

from charcnn_ext.cli.arguments import one_line_errors, parse
from charcnn_ext.training import Interrupted, TrainConfig, configure, train
from charcnn_ext.training.config import Recipe
from charcnn_ext.training.recipes import PRESETS


def main(argv: Sequence[str]) -> None:
    with one_line_errors():
        config = parse(TrainConfig, argv, "charcnn train", default=_defaults(argv))
        try:
            result = train(config)
        except Interrupted as stop:
            raise SystemExit(128 + stop.signal) from None
        if result is None:  # another process of the job prints it
            return
        if config.run.json:
            print(json.dumps(dataclasses.asdict(result)))
        else:
            print(f"test perplexity {result.test_ppl:.2f} over {result.test_tokens:,} tokens")


def _defaults(argv: Sequence[str]) -> TrainConfig:
    """A few flags choose the defaults of all others. The full parser reports any mistakes."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    early.add_argument("--model", choices=PRESETS)
    early.add_argument("--recipe", choices=typing.get_args(Recipe))
    early.add_argument("--epochs", type=int)
    early.add_argument("--mlp-layers", "--mlp_layers", type=int)
    early.add_argument("--out")
    early.add_argument("--init-from", "--init_from")
    early.add_argument("--resume", action="store_true")
    flags = {}
    with contextlib.suppress(argparse.ArgumentError):
        flags = vars(early.parse_known_args(argv)[0])
    return configure(**{name: value for name, value in flags.items() if value})
