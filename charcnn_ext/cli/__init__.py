"""The `charcnn` command. Each subcommand's module is imported only when it runs."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module

# name: (module, summary). The module has `main`, or a dataclass of the command's name with `run`.
COMMANDS = {
    "train": ("train", "train a model"),
    "evaluate": ("scoring", "perplexity of a file"),
    "score": ("scoring", "a log-probability for each line"),
    "suggest": ("prediction", "the most probable next words"),
    "generate": ("prediction", "sample text"),
    "embed": ("vectors", "word vectors, or the hidden states of a sentence"),
    "neighbors": ("vectors", "the nearest words, before and after the highway"),
    "plot": ("plot", "character n-grams, filters or learning curves"),
    "export": ("export", "write an n-gram model as ARPA"),
    "info": ("info", "which kernels are built and in use"),
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # text goes out as it comes in, in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if name in ("-h", "--help"):
        print("usage: charcnn COMMAND [--help] ...\n")
        for command, (_, summary) in COMMANDS.items():
            print(f"  {command:<11}{summary}")
        return

    from charcnn_ext.cli.arguments import one_line_errors, parse
    from charcnn_ext.errors import CharCNNError

    with one_line_errors():
        if name not in COMMANDS:
            raise CharCNNError(f"{name!r} is not a command: expected one of {', '.join(COMMANDS)}")
        module = import_module(f"{__name__}.{COMMANDS[name][0]}")
        if hasattr(module, "main"):
            module.main(arguments)
        else:
            parse(getattr(module, name.title()), arguments, f"charcnn {name}").run()
        sys.stdout.flush()  # here, where a closed pipe or a full disk is reported
