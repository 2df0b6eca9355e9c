"""The interface that every kind of model shares."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference.results import Evaluation, Score, summarise
from charcnn_ext.inference.sampling import Sampler, best
from charcnn_ext.text import (
    EOS,
    EOS_ID,
    SPLITS,
    UNK,
    UNK_ID,
    TextOptions,
    Vocabulary,
    number_words,
    ptb_lines,
    read_lines,
)

if TYPE_CHECKING:
    from torch import Tensor

BATCH_CHARS = 1 << 18  # of text scored at once, which bounds the memory


def text_lines(path: str | Path, encoding: str = "utf-8", progress: bool = False) -> Iterable[str]:
    """The lines of a file, of standard input ("-"), or of a Penn Treebank split ("ptb:test")."""
    for split in SPLITS:
        if path == f"ptb:{split}":
            return ptb_lines(split)
    return read_lines(path if path == "-" else Path(path).expanduser(), encoding, progress)


def batches(lines: Iterable[str], stalled: Callable[[], bool] = bool) -> Iterator[list[str]]:
    """Group lines for scoring. A batch ends early when `stalled()` says that none is waiting."""
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line) + 8
        if size >= BATCH_CHARS or stalled():
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Model(ABC):
    """A trained language model, as `load` returns it. Several threads may use one at once.

    Text is split into words as the training text was. Inside, it travels as `types`, a list of
    distinct words that begins with `</s>`, and `ids` into that list, so that each kind of model
    looks at a spelling once.
    """

    kind: str  # for messages
    has_highway = False  # whether `before_highway` changes a vector

    def __init__(self, vocabulary: Vocabulary, text: TextOptions) -> None:
        self.vocabulary, self.text = vocabulary, text
        self.known = np.arange(len(vocabulary)) != UNK_ID  # the words that may be proposed

    @abstractmethod
    def stream_log_probs(
        self, types: list[str], ids: np.ndarray, progress: bool = False
    ) -> np.ndarray:
        """Each token's log-probability in running text, as perplexity counts it."""

    @abstractmethod
    def sentence_log_probs(
        self, types: list[str], ids: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """The same, starting afresh at each sentence. `lengths` count end-of-sentence."""

    @abstractmethod
    def read(self, words: list[str], memory: Any = None) -> Any:
        """What the model remembers after more words; None is the start of a text."""

    @abstractmethod
    def next_log_probs(self, memory: Any) -> np.ndarray:
        """The next word's distribution, as a new array."""

    def best_next(self, memory: Any, k: int, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids and log-probabilities of the k most probable next words that the mask allows."""
        log_probs = np.where(allowed, self.next_log_probs(memory), -np.inf)
        ids = best(log_probs, k)
        return ids, log_probs[ids]

    def draw_next(self, memory: Any, sampler: Sampler, rng: np.random.Generator) -> int:
        """The id of a sampled next word, which is never `<unk>`."""
        log_probs = self.next_log_probs(memory)
        log_probs[UNK_ID] = -np.inf
        return sampler.draw(log_probs, rng)

    def evaluate(
        self, path: str | Path, *, encoding: str = "utf-8", progress: bool = False
    ) -> Evaluation:
        """Perplexity over every token of a file, with an unknown word counted as `<unk>`."""
        types, ids = self._number(path, encoding, progress)
        targets = self.vocabulary.ids(types)[ids]
        return summarise(self.stream_log_probs(types, ids, progress), targets, self.vocabulary)

    def perplexity(self, path: str | Path, *, encoding: str = "utf-8") -> float:
        return self.evaluate(path, encoding=encoding).perplexity

    def score(self, sentences: Iterable[str]) -> list[Score]:
        """One result for each sentence, each scored on its own."""
        return list(self.iter_scores(sentences))

    def iter_scores(self, sentences: Iterable[str]) -> Iterator[Score]:
        """`score` in bounded memory, for a stream of any length."""
        for batch in batches(as_strings(sentences)):
            yield from self._score_batch([[*self.text.words(line), EOS] for line in batch])

    def state(self, context: str = "") -> State:
        """The point after `context`, from which to go on a word at a time."""
        return State(self, self.read(self._context_words(context)))

    def suggest(self, context: str, k: int = 5, *, prefix: str = "") -> list[tuple[str, float]]:
        """The k most probable next words that begin with `prefix`, and their probabilities."""
        return self.state(context).suggest(k, prefix=prefix)

    def generate(
        self,
        prompt: str = "",
        *,
        sentences: int = 1,
        max_words: int = 100,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """The prompt and a sampled continuation without `<unk>`, one sentence a line.

        A sentence is cut off after `max_words` new words. Temperature 0 takes the best word.
        """
        if min(sentences, max_words) < 1 or (seed or 0) < 0:
            raise CharCNNError(
                "expected sentences and max words of at least 1 and a seed of at least 0, "
                f"got {sentences}, {max_words} and {seed}"
            )
        sampler, rng = Sampler(temperature, top_k, top_p), np.random.default_rng(seed)
        words = self._context_words(prompt)
        memory = self.read(words)
        for _ in range(sentences):
            for count in range(max_words + 1):
                word = self.draw_next(memory, sampler, rng) if count < max_words else EOS_ID
                words.append(self.vocabulary.words[word])
                memory = self.read(words[-1:], memory)
                if word == EOS_ID:
                    break
        ends = [i for i, word in enumerate(words) if word == EOS]
        return "\n".join(
            " ".join(words[a + 1 : b]) for a, b in zip([-1, *ends], ends, strict=False)
        )

    def mix(
        self,
        other: Model,
        *,
        valid: str | Path | None = None,
        weight: float | None = None,
        encoding: str = "utf-8",
    ) -> Mixture:
        """Interpolate with a model of the same words, at a `weight` or at the best for `valid`."""
        if (valid is None) == (weight is None):
            raise CharCNNError("mixing needs validation text or a weight, and not both")
        mixture = Mixture(self, other, 0.5 if weight is None else weight)
        if valid is not None:
            mixture.fit(*self._number(valid, encoding))
        return mixture

    def embed(self, words: Iterable[str], *, before_highway: bool = False) -> Tensor:
        """A vector for each word, seen or not: (words, size)."""
        raise self.lacks("word vectors")

    def neighbors(
        self, word: str, k: int = 5, *, before_highway: bool = False
    ) -> list[tuple[str, float]]:
        """The k other words of the vocabulary whose vectors are nearest, with their cosines."""
        raise self.lacks("word vectors, and so no neighbours")

    def hidden_states(self, sentence: str) -> Tensor:
        """The context network's output after each word: (words, hidden size)."""
        raise self.lacks("hidden states")

    def has_vector(self, word: str) -> bool:
        """False where `embed` can only give the vector of `<unk>`."""
        raise self.lacks("word vectors")

    def lacks(self, what: str) -> CharCNNError:
        return CharCNNError(f"{self.kind} has no {what}")

    def __repr__(self) -> str:
        return f"<{self.kind} of {len(self.vocabulary):,} words>"

    def _number(
        self, path: str | Path, encoding: str, progress: bool = False
    ) -> tuple[list[str], np.ndarray]:
        types, (ids,) = number_words([text_lines(path, encoding, progress)], self.text)
        if not ids.any():
            raise CharCNNError(f"{'standard input' if path == '-' else path} has no words")
        return types, ids

    def _context_words(self, context: str) -> list[str]:
        """A line end or `</s>` closes a sentence; the last one may stay open."""
        *closed, last = checked_text(context).split("\n")
        words = [word for line in closed for word in (*self.text.words(line), EOS)]
        return words + self.text.words(f"{last} {EOS}")

    @cached_property
    def _initials(self) -> np.ndarray:
        return np.array(self.vocabulary.words, "U1").view(np.uint32)

    def _completions(self, prefix: str) -> np.ndarray:
        """A mask of the words that begin with `prefix`."""
        words, matches = self.vocabulary.words, self._initials == ord(prefix[0])
        matches[[EOS_ID, UNK_ID]] = False
        if len(prefix) > 1:
            ids = np.flatnonzero(matches)
            matches[ids] = [words[i].startswith(prefix) for i in ids.tolist()]
        return matches

    @cached_property
    def _char_cost(self) -> float:
        """Spelling draws each character, then the word's end, evenly from the alphabet."""
        return math.log(len(set("".join(self.vocabulary.words[2:]))) + 1)

    def _score_batch(self, sentences: list[list[str]]) -> Iterator[Score]:
        tokens = list(chain.from_iterable(sentences))
        index = {word: i for i, word in enumerate(dict.fromkeys([EOS, *tokens]))}
        types, ids = list(index), np.fromiter(map(index.__getitem__, tokens), np.int64)
        lengths = np.fromiter(map(len, sentences), np.int64)
        starts = lengths.cumsum() - lengths

        unknown = self.vocabulary.ids(types) == UNK_ID
        spelling = np.zeros(len(types))
        for i in np.flatnonzero(unknown).tolist():
            if types[i] != UNK:
                spelling[i] = (len(types[i]) + 1) * self._char_cost
        log_probs = self.sentence_log_probs(types, ids, lengths) - spelling[ids]

        totals = np.add.reduceat(log_probs, starts).tolist()
        unknowns = np.add.reduceat(unknown[ids], starts).tolist()
        each = log_probs.tolist()
        for words, start, total, count in zip(
            sentences, starts.tolist(), totals, unknowns, strict=True
        ):
            yield Score(total, len(words), count, words, each[start : start + len(words)])


def as_strings(strings: Iterable[str]) -> Iterable[str]:
    """A lone string is one item, not one for each character."""
    return map(checked_text, [strings] if isinstance(strings, str | bytes) else strings)


def checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"expected text as a str, received {type(text).__name__} {repr(text)[:40]}")
    return text


@dataclass(frozen=True, eq=False)
class State:
    """A point in a text. It never changes, so a search can branch from it."""

    model: Model
    memory: Any = field(repr=False)

    def after(self, text: str) -> State:
        """The state after one more word, or several."""
        words = self.model._context_words(text)
        return State(self.model, self.model.read(words, self.memory)) if words else self

    def suggest(self, k: int = 5, *, prefix: str = "") -> list[tuple[str, float]]:
        """As `Model.suggest`. `</s>` proposes ending the sentence; `<unk>` is never proposed."""
        model, words = self.model, self.model.vocabulary.words
        prefix = normalise(prefix, model.text)
        allowed = model._completions(prefix) if prefix else model.known
        ids, log_probs = model.best_next(self.memory, k, allowed)
        pairs = zip(ids.tolist(), log_probs.tolist(), strict=True)
        return [(words[i], math.exp(value)) for i, value in pairs]


def normalise(word: str, text: TextOptions) -> str:
    """One word in the form that the model would read it, without being split."""
    return " ".join(TextOptions(lowercase=text.lowercase).words(f"{checked_text(word)} {EOS}"))


class Mixture(Model):
    """`weight` times the first model's probabilities, plus the rest times the second's."""

    kind = "a mixture"

    def __init__(self, first: Model, second: Model, weight: float) -> None:
        super().__init__(first.vocabulary, first.text)
        if not 0 <= weight <= 1:
            raise CharCNNError(f"the mixing weight must be from 0 to 1, got {weight}")
        if differing := first.vocabulary.index.keys() ^ second.vocabulary.index.keys():
            raise CharCNNError(
                f"only models of the same vocabulary can be mixed, and {len(differing):,} words "
                f"({min(differing)!r} among them) are in just one: train both on the same text "
                "with the same vocabulary options"
            )
        self.parts, self.weight = (first, second), weight
        self._second_ids = second.vocabulary.ids(first.vocabulary.words)

    def fit(self, types: list[str], ids: np.ndarray) -> None:
        """Set the weight at which the text is most probable, by bisection on the slope."""
        first, second = (part.stream_log_probs(types, ids) for part in self.parts)
        share = np.exp(first - np.logaddexp(first, second))
        self.weight = 0.5
        for halvings in range(2, 22):
            slope = (
                (2 * share - 1) / (self.weight * share + (1 - self.weight) * (1 - share))
            ).sum()
            self.weight += math.copysign(0.5**halvings, slope)

    def _mixed(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.logaddexp(first + np.log(self.weight), second + np.log1p(-self.weight))

    def stream_log_probs(
        self, types: list[str], ids: np.ndarray, progress: bool = False
    ) -> np.ndarray:
        return self._mixed(*(part.stream_log_probs(types, ids, progress) for part in self.parts))

    def sentence_log_probs(
        self, types: list[str], ids: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        return self._mixed(*(part.sentence_log_probs(types, ids, lengths) for part in self.parts))

    def read(self, words: list[str], memory: Any = None) -> Any:
        pairs = zip(self.parts, memory or (None, None), strict=True)
        return tuple(part.read(words, own) for part, own in pairs)

    def next_log_probs(self, memory: Any) -> np.ndarray:
        first, second = (part.next_log_probs(m) for part, m in zip(self.parts, memory, strict=True))
        return self._mixed(first, second[self._second_ids])
