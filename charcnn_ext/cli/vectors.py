"""`charcnn embed` and `charcnn neighbors`."""

import sys
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from charcnn_ext.cli.common import Count, Flag, WithModel, output, print_table, to_json
from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference import Model
from charcnn_ext.inference.model import text_lines
from charcnn_ext.inference.word2vec import labelled_rows, word2vec_text

Words = Positional[Annotated[tuple[str, ...], arg(metavar="WORD")]]


@dataclass
class Embed(WithModel):
    """Write word vectors in word2vec's text format; by default the whole vocabulary's."""

    words: Words = ()
    """Any words, seen in training or not."""
    file: str | None = None
    """Also each distinct word of this text; - is standard input."""
    before_highway: Flag = False
    """Take the vectors before the highway layers."""
    states: Flag = False
    """Read the words as a sentence, and write the hidden state after each."""
    out: str = "-"
    """The file to write; - is standard output."""
    encoding: str = "utf-8"
    """The encoding of --file."""

    def run(self) -> None:
        if self.states and (self.file or self.before_highway or not self.words):
            raise CharCNNError("--states needs a sentence, and neither --file nor --before-highway")
        model, sentence = self.load(), " ".join(self.words)
        if self.states:
            states = model.hidden_states(sentence)
            rows = labelled_rows(model.text.words(sentence), states)
            pieces = iter([f"{len(states)} {states.shape[1]}\n", rows])
        else:
            pieces = word2vec_text(model, self._chosen(model), self.before_highway)
        with output(self.out) as file:
            file.writelines(piece.encode(errors="backslashreplace") for piece in pieces)

    def _chosen(self, model: Model) -> list[str]:
        if not self.words and self.file is None:
            return model.vocabulary.words
        chosen = dict.fromkeys(" ".join(self.words).split())
        for line in text_lines(self.file, self.encoding) if self.file else ():
            chosen.update(dict.fromkeys(model.text.words(line)))
        if unseen := [word for word in chosen if not model.has_vector(word)]:
            print(
                f"{model.kind} gives the vector of <unk> to words outside its vocabulary: "
                f"{len(unseen):,} here, such as {unseen[0]!r}",
                file=sys.stderr,
            )
        return list(chosen)


@dataclass
class Neighbors(WithModel):
    """Print each word's nearest words by cosine, before and after the highway layers."""

    words: Words
    """Any words, seen in training or not."""
    k: Count = 5
    """How many neighbours."""
    json: Flag = False
    """Print a JSON object for each word."""

    def run(self) -> None:
        if not self.words:
            raise CharCNNError("name at least one word; see charcnn neighbors --help")
        model = self.load()
        layers = {"before_highway": True, "after_highway": False}
        if not model.has_highway:
            layers = {"neighbors": False}
        found = [
            {name: model.neighbors(word, self.k, before_highway=v) for name, v in layers.items()}
            for word in self.words
        ]
        rows = [["word", *(cell for name in layers for cell in (name.replace("_", " "), "cosine"))]]
        for word, lists in zip(self.words, found, strict=True):
            if self.json:
                print(to_json({"word": word, **lists}))
            for rank, pairs in enumerate(zip(*lists.values(), strict=True)):
                cells = (cell for near, cosine in pairs for cell in (near, f"{cosine:.3f}"))
                rows.append(["" if rank else word, *cells])
        if not self.json:
            print_table(rows, "<" + "<>" * len(layers))
