"""`charcnn suggest` and `charcnn generate`."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from charcnn_ext.cli.common import Count, Flag, WithMixture, to_json

Words = Positional[Annotated[tuple[str, ...], arg(metavar="TEXT")]]


@dataclass
class Suggest(WithMixture):
    """Print the most probable next words with their probabilities."""

    context: Words = ()
    """The sentence so far."""
    k: Count = 5
    """How many words."""
    prefix: str = ""
    """The typed part of the next word, to be completed."""
    json: Flag = False
    """Print a JSON list."""

    def run(self) -> None:
        found = self.load().suggest(" ".join(self.context), self.k, prefix=self.prefix)
        if self.json:
            print(to_json([{"word": word, "probability": p} for word, p in found]))
            return
        for word, probability in found:
            print(f"{word}\t{probability:.4g}")


@dataclass
class Generate(WithMixture):
    """Print the prompt and a sampled continuation, one sentence a line."""

    prompt: Words = ()
    """The text to continue."""
    sentences: int = 1
    """How many sentences to finish."""
    max_words: int = 100
    """Cut a sentence off after this many new words."""
    temperature: float = 1.0
    """Lower is more conservative; 0 always takes the best word."""
    top_k: int | None = None
    """Sample among this many of the best words."""
    top_p: float = 1.0
    """Sample among the fewest words that hold this share of the probability."""
    seed: int | None = None
    """Repeat the same text."""

    def run(self) -> None:
        names = ("sentences", "max_words", "temperature", "top_k", "top_p", "seed")
        options = {name: getattr(self, name) for name in names}
        print(self.load().generate(" ".join(self.prompt), **options))
