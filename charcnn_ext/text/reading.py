"""Files to lines, and lines to words."""

import bz2
import functools
import gzip
import io
import lzma
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from charcnn_ext.errors import CharCNNError, require
from charcnn_ext.text.vocabulary import BOS, EOS

DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


@dataclass(frozen=True)
class TextOptions:
    """How lines become words. A model stores these and applies them to all that it reads."""

    lowercase: bool = False
    """Lower-case the text."""
    tokenize: bool = False
    """Split raw prose at Unicode word boundaries, not only at white space."""
    keep_empty_lines: bool = False
    """Count an empty line as a sentence, as the published WikiText figures do."""

    def words(self, line: str) -> list[str]:
        """The line's words, without `<s>` and without a closing `</s>`."""
        line = line.replace("\ufeff", "")
        line = unicodedata.normalize("NFC", line.lower() if self.lowercase else line)
        words = line.split()
        if self.tokenize:
            words = list(chain.from_iterable(map(_TOKENS.__getitem__, words)))
        if "s>" in line:
            words = [word for word in words if word != BOS]
            if words[-1:] == [EOS]:
                words.pop()
        return words


class _Tokens(dict[str, list[str]]):
    """The tokens of each run of characters between spaces; short, early runs are remembered."""

    def __missing__(self, run: str) -> list[str]:
        tokens = _token_pattern().findall(run)
        if len(run) <= 24 and len(self) < 200_000:
            self[run] = tokens
        return tokens


_TOKENS = _Tokens()


@functools.cache
def _token_pattern() -> Any:
    # With (?w), \b is the default word boundary of Unicode's annex 29.
    return require("regex", "tokenize").compile(r"(?w)<unk>|</?s>|.+?\b")


def read_lines(path: str | Path, encoding: str = "utf-8", progress: bool = False) -> Iterator[str]:
    """Stream the lines of a file, which may be compressed; "-" is standard input.

    Lines keep their "\\n". With `progress`, a slow read shows a bar on a terminal.
    """
    from_stdin = path == "-"
    name = "standard input" if from_stdin else str(path)
    remedy = "save it as UTF-8, or name its encoding with --encoding (utf-16, utf-16-le, cp1252...)"
    if from_stdin and sys.stdin is None:
        raise CharCNNError("cannot read standard input: it is closed")
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if from_stdin else stack.enter_context(Path(path).open("rb"))
            decompress = DECOMPRESSORS.get(Path(path).suffix.lower())
            text = io.TextIOWrapper(decompress(raw) if decompress else raw, encoding)
            stack.callback(text.detach)  # or dropping the wrapper would close standard input
            bar = None
            if progress and not from_stdin and raw.seekable():
                size = Path(path).stat().st_size
                style: dict[str, Any] = {"unit": "B", "unit_scale": True, "leave": False}
                bar = stack.enter_context(tqdm(None, name, size, delay=0.5, disable=None, **style))
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise CharCNNError(
                        f"{name} has a NUL byte in line {number}, so it is a binary file or not "
                        f"{encoding} text: {remedy}"
                    )
                if bar is not None and number % 4096 == 0:
                    bar.update(raw.tell() - bar.n)
                yield line
    except UnicodeError as error:
        raise CharCNNError(f"{name} is a binary file or not {encoding} text: {remedy}") from error
    except LookupError as error:
        raise CharCNNError(f"--encoding: {encoding!r} is not a known text encoding") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise CharCNNError(f"cannot read {name}: {cause}") from error
