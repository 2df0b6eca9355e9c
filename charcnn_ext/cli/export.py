"""`charcnn export`."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from charcnn_ext.cli.common import output
from charcnn_ext.inference import load
from charcnn_ext.inference.ngram import CountModel
from charcnn_ext.models.ngram.arpa import write_arpa


@dataclass
class Export:
    """Write an n-gram model in ARPA format."""

    model: Positional[Annotated[str, arg(metavar="MODEL")]]
    """An n-gram run's folder."""
    out: str = "-"
    """The file to write, compressed if it ends in .gz, .bz2 or .xz; - is standard output."""

    def run(self) -> None:
        model = load(self.model, warm_up=False)
        if not isinstance(model, CountModel):
            raise model.lacks("ARPA form: only an n-gram model can be exported")
        with output(self.out) as file:
            write_arpa(file, model.ngrams, model.vocabulary)
