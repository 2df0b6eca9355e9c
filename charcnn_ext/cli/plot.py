"""`charcnn plot ngrams | filters | curves`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from charcnn_ext.cli.arguments import parse
from charcnn_ext.cli.common import Count, Flag, WithModel, output, to_json
from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference.plots import plot_curves, plot_ngrams

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")


@dataclass
class Ngrams(WithModel):
    """Plot the convolution's vectors for character n-grams, projected by PCA."""

    out: str = "ngrams.png"
    """The picture to write: .png, .svg or .pdf."""

    def run(self) -> None:
        from charcnn_ext.inference.spelling import Convolution

        _save(plot_ngrams(Convolution(self.load()).ngram_map()), self.out)


@dataclass
class Filters(WithModel):
    """List the n-grams that each filter responds to most."""

    k: Count = 5
    """N-grams for each filter."""
    json: Flag = False
    """Print a JSON object for each filter."""

    def run(self) -> None:
        from charcnn_ext.inference.spelling import Convolution

        for found in Convolution(self.load()).filters(self.k):
            ngrams = " ".join(f"{ngram} {value:.2f}" for ngram, value in found.ngrams)
            print(
                to_json(found._asdict())
                if self.json
                else f"{found.number}\t{found.width}\t{ngrams}"
            )


@dataclass
class Curves:
    """Plot the learning curves of one or more runs."""

    runs: Positional[Annotated[tuple[str, ...], arg(metavar="RUN")]]
    """The runs' folders."""
    out: str = "curves.png"
    """The picture to write: .png, .svg or .pdf."""

    def run(self) -> None:
        _save(plot_curves(self.runs), self.out)


def _save(figure: "Figure", name: str) -> None:
    if (kind := Path(name).suffix[1:].lower()) not in FORMATS:
        raise CharCNNError(f"--out must end in .png, .svg or .pdf, got {name}")
    with output(name) as file:
        figure.savefig(file, format=kind)
    print(f"wrote {name}", file=sys.stderr)


def main(argv: Sequence[str]) -> None:
    kinds: dict[str, Any] = {"ngrams": Ngrams, "filters": Filters, "curves": Curves}
    name, *arguments = argv or [""]
    if name in ("-h", "--help"):
        print("usage: charcnn plot KIND [--help] ...\n")
        for kind, command in kinds.items():
            print(f"  {kind:<9}{command.__doc__}")
    elif name in kinds:
        parse(kinds[name], arguments, f"charcnn plot {name}").run()
    else:
        raise CharCNNError("expected plot ngrams MODEL, plot filters MODEL or plot curves RUN...")
