"""Arguments and output that the commands on a trained model share."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Annotated, Any

from tyro.conf import FlagCreatePairsOff, Positional, arg

from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference import Model, load
from charcnn_ext.models.saved import atomic_file
from charcnn_ext.text.reading import DECOMPRESSORS

Flag = FlagCreatePairsOff[bool]
Count = Annotated[int, arg(aliases=("-k",))]


@dataclass
class WithModel:
    model: Positional[Annotated[str, arg(metavar="MODEL")]]
    """A run's folder, or an ARPA file."""
    device: str = field(default="cpu", kw_only=True)
    """Where a neural model runs."""

    def load(self) -> Model:
        return load(self.model, self.device, warm_up=False)


@dataclass(kw_only=True)
class WithMixture(WithModel):
    mix: str | None = None
    """A second model of the same vocabulary, such as an n-gram model, to interpolate with."""
    mix_valid: str | None = None
    """Validation text on which to fit the mixture's weight."""
    mix_weight: float | None = None
    """The first model's share of the mixture, in place of --mix-valid."""
    encoding: str = "utf-8"
    """The encoding of text files."""

    def load(self) -> Model:
        if (self.mix is not None) != (self.mix_valid is not None) + (self.mix_weight is not None):
            raise CharCNNError("--mix MODEL goes with either --mix-valid FILE or --mix-weight W")
        model = super().load()
        if self.mix is None:
            return model
        other = load(self.mix, self.device, warm_up=False)
        mixture = model.mix(
            other, valid=self.mix_valid, weight=self.mix_weight, encoding=self.encoding
        )
        if self.mix_valid is not None:
            print(f"fitted --mix-weight {mixture.weight:.6f}", file=sys.stderr)
        return mixture


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def print_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has a < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{n}}" for cell, side, n in zip(row, align, widths, strict=True))
        print("  ".join(cells).rstrip())


@contextlib.contextmanager
def output(name: str) -> Iterator[IO[bytes]]:
    """Standard output for "-", else a file that is compressed by its suffix and appears whole."""
    path = Path(name).expanduser()
    with contextlib.ExitStack() as stack:
        if name == "-":
            file: IO[bytes] = sys.stdout.buffer
        elif path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            file = stack.enter_context(path.open("wb"))
        else:
            file = stack.enter_context(atomic_file(path.resolve()))
        if compress := DECOMPRESSORS.get(path.suffix.lower()):
            file = stack.enter_context(compress(file, "wb"))
        yield file
