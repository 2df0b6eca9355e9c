"""ARPA, the text format that n-gram toolkits and speech decoders share."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from charcnn_ext import extension
from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.ngram.model import NgramModel, Table, find_ngrams, pack
from charcnn_ext.text.reading import read_lines
from charcnn_ext.text.vocabulary import BOS, EOS, EOS_ID, UNK, UNK_ID, Vocabulary

BLOCK_LINES = 1 << 16
BLOCKS_AT_ONCE = 8
MAX_PREAMBLE_LINES = 1000
LOG10_ZERO = -99  # ARPA's stand-in for the logarithm of zero
LOG10_ABSENT_WORD = -100  # KenLM's for <unk> in a file that lacks it


def _arpa_lines(words: list[str]) -> Any:
    return extension.load("arpa").ArpaLines(words)


def write_arpa(file: IO[bytes], model: NgramModel, vocabulary: Vocabulary) -> None:
    bos_id = len(vocabulary)
    lines = _arpa_lines([*vocabulary.words, BOS])
    sizes = [len(table.keys) for table in model.tables]
    if model.order == 1:
        sizes.append(0)  # KenLM refuses a file without a section of bigrams

    def block(order: int, start: int) -> bytes:
        table, rows = model.tables[order - 1], slice(start, start + BLOCK_LINES)
        ids = model.ngrams(order, rows)
        backoff = table.log10_backoff[rows].copy() if order < model.order else None
        if order > 1:
            ids[ids[:, 0] == EOS_ID, 0] = bos_id
        elif backoff is not None:
            backoff[ids[:, 0] == EOS_ID] = 0  # it is written with <s>
        return lines.format(ids, table.log10_prob[rows], backoff)

    file.write(b"\\data\\\n")
    for order, size in enumerate(sizes, 1):
        file.write(b"ngram %d=%d\n" % (order, size + (order == 1)))
    with ThreadPoolExecutor() as pool:
        for order, size in enumerate(sizes, 1):
            file.write(b"\n\\%d-grams:\n" % order)
            if order == 1:
                backoff = model.tables[0].log10_backoff[[EOS_ID]] if model.order > 1 else None
                file.write(lines.format([[bos_id]], [LOG10_ZERO], backoff))
            starts = iter(range(0, size, BLOCK_LINES))
            while some := list(islice(starts, BLOCKS_AT_ONCE)):
                file.writelines(pool.map(block, [order] * len(some), some))
    file.write(b"\n\\end\\\n")


def read_arpa(path: str | Path) -> tuple[NgramModel, Vocabulary]:
    """Read a file, which may be compressed. N-grams that cross a line end are left out."""
    try:
        return _Reader(path).read()
    except CharCNNError as error:
        if isinstance(error.__cause__, UnicodeError) or "NUL byte" in str(error):
            raise CharCNNError(
                f"{path} is not a model: expected a run's folder, or an ARPA file as UTF-8 text"
            ) from error
        raise


class _Reader:
    def __init__(self, path: str | Path) -> None:
        self.path = path
        self.lines = read_lines(path)
        self.line_number = 0

    def read(self) -> tuple[NgramModel, Vocabulary]:
        sizes = self._header()
        tables = [self._unigrams(sizes[0])]
        for order, size in enumerate(sizes[1:], 2):
            self._expect(f"\\{order}-grams:", self._next_line())
            tables.append(self._ngrams(tables, size))
        self._expect("\\end\\", self._next_line())
        while not len(tables[-1].keys) and not tables[-2].log10_backoff.any():
            tables.pop()
        tables[-1] = tables[-1]._replace(log10_backoff=np.empty(0, np.float32))
        return NgramModel(tables, EOS_ID), self.vocabulary

    def _error(self, problem: str) -> CharCNNError:
        return CharCNNError(f"{self.path}, line {self.line_number}: {problem}")

    def _next_line(self) -> str:
        """The next line that is not blank."""
        while not (line := self._take(1)[0].strip()):
            pass
        return line

    def _take(self, count: int) -> list[str]:
        lines = list(islice(self.lines, count))
        self.line_number += len(lines)
        if len(lines) < count:
            raise self._error("the file ends before \\end\\, so it is truncated")
        return lines

    def _expect(self, expected: str, line: str) -> None:
        if line != expected:
            raise self._error(f"expected {expected}, got {line[:80]!r}")

    def _header(self) -> list[int]:
        for line in islice(self.lines, MAX_PREAMBLE_LINES):
            self.line_number += 1
            if line.lstrip("\ufeff").strip() == "\\data\\":
                break
        else:
            raise CharCNNError(
                f"{self.path} is not a model: expected a run's folder, or an ARPA file, "
                "which begins with \\data\\"
            )
        sizes: list[int] = []
        while match := re.fullmatch(
            rf"ngram\s+{len(sizes) + 1}\s*=\s*(\d{{1,10}})", line := self._next_line()
        ):
            sizes.append(int(match[1]))
        self._expect("\\1-grams:" if sizes else "ngram 1=COUNT", line)
        return sizes

    def _parse(self, lines: list[str], order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lines just taken, as ids, probabilities and back-off weights."""
        ids, prob, backoff, good = self.parser.parse("".join(lines), len(lines), order)
        if good < len(lines):
            self.line_number -= len(lines) - good - 1
            raise self._error(
                f"expected a log-probability, {order} of the 1-grams' words and an optional "
                f"back-off weight, got {lines[good].strip()[:80]!r}"
            )
        prob[np.isinf(prob)] = backoff[np.isinf(backoff)] = LOG10_ZERO
        return self.id_of_parsed[ids], prob, backoff

    def _unigrams(self, size: int) -> Table:
        lines = self._take(size)
        # Only ASCII blanks separate fields: a word may hold a no-break space.
        field = re.compile(r"[ \t]*[^ \t\n]*[ \t]*([^ \t\n]*)")
        found = [match[1] for line in lines if (match := field.match(line)) and match[1]]
        present = set(found)
        if len(present) < len(found):
            raise self._error("a word occurs twice among the 1-grams that end here")
        index = {EOS: EOS_ID, UNK: UNK_ID}
        self.id_of_parsed = np.empty(len(found), np.int32)
        for i, word in enumerate(found):
            # Text is scored in composed form, so that is the form to know a word by.
            usual = UNK if word == UNK.upper() else unicodedata.normalize("NFC", word)
            if usual not in present:
                present.add(word := usual)
            self.id_of_parsed[i] = -1 if word == BOS else index.setdefault(word, len(index))
        self.vocabulary = Vocabulary(list(index))
        self.parser = _arpa_lines(found)

        ids, prob, backoff = self._parse(lines, 1)
        if EOS not in present:
            raise self._error(f"the 1-grams that end here lack {EOS}")
        # <s> has id -1, so it lands in the spare last place.
        probs = np.full(len(index) + 1, LOG10_ABSENT_WORD, np.float32)
        backoffs = np.zeros_like(probs)
        probs[ids[:, 0]], backoffs[ids[:, 0]] = prob, backoff
        backoffs[EOS_ID] = backoffs[-1]
        return Table(np.arange(len(index), dtype=np.int64), probs[:-1], backoffs[:-1])

    def _blocks(self, lower: list[Table], size: int) -> Iterator[Table]:
        order = len(lower) + 1
        for start in range(0, max(size, 1), BLOCK_LINES):
            lines = self._take(min(BLOCK_LINES, size - start))
            ids, prob, backoff = self._parse(lines, order)
            within = np.flatnonzero((ids[:, 1:] >= 0).all(1) & (ids[:, :-1] != EOS_ID).all(1))
            ids = ids[within]
            ids[ids[:, 0] < 0, 0] = EOS_ID
            contexts = find_ngrams(lower, ids[:, :-1])
            if (contexts < 0).any():
                self.line_number -= len(lines) - int(within[contexts.argmin()]) - 1
                raise self._error(f"this {order}-gram's context is not among the {order - 1}-grams")
            yield Table(pack(contexts, ids[:, -1]), prob[within], backoff[within])

    def _ngrams(self, lower: list[Table], size: int) -> Table:
        keys, prob, backoff = map(np.concatenate, zip(*self._blocks(lower, size), strict=True))
        by_key = keys.argsort()
        table = Table(keys[by_key], prob[by_key], backoff[by_key])
        if (table.keys[1:] == table.keys[:-1]).any():
            raise self._error(f"one of the {len(lower) + 1}-grams that end here occurs twice")
        return table
