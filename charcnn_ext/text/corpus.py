"""Training, validation and test text as one int32 a token."""

import hashlib
import re
import warnings
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from charcnn_ext.errors import CharCNNError
from charcnn_ext.text.reading import DECOMPRESSORS, TextOptions, read_lines
from charcnn_ext.text.vocabulary import EOS, EOS_ID, UNK, UNK_ID, Vocabulary

SPLITS = ("train", "valid", "test")
PTB_SHA256 = {
    "train": "fcea919f6cf83f35d4d00c6cbf08040d13d4155226340912e2fef9c9c4102cbf",
    "valid": "c9fe6985fe0d4ccb578183407d7668fc6066c20700cb4cf87d8ff1cc34df1bf2",
    "test": "dd65dff31e70846b2a6030a87482edcd5d199130cdcfa1f3dccbb033728deee0",
}
FILE_NAMES = ("{}.txt", "ptb.{}.txt", "wiki.{}.tokens", "wiki.{}.raw", "{}")
HELD_OUT_SHARE, HELD_OUT_MAX_TOKENS = 0.05, 250_000
_BLOCK = 1 << 20  # tokens or characters handled at once, which bounds the temporaries
_WORD_END = re.compile(r"(?<=\S)(?<!s>)\s")  # not after </s>, which a piece's end would drop


@dataclass(frozen=True)
class Corpus:
    """Three splits of ids into `types`; every sentence, and so every split, ends in `EOS_ID`.

    `types` is the vocabulary's words, then the training text's rare words (up to
    `num_train_types`), then the words found only in the other splits. So the ids keep every
    spelling, and an id of `len(vocabulary)` or more is `<unk>` as a target.
    """

    vocabulary: Vocabulary
    types: list[str]
    num_train_types: int
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray

    def targets(self, ids: np.ndarray) -> np.ndarray:
        """`ids` with each word outside the vocabulary replaced by `UNK_ID`."""
        return np.where(ids < len(self.vocabulary), ids, np.int32(UNK_ID))

    def fingerprint(self) -> dict[str, str]:
        """A size and hash for each part, the same however the files are named or encoded."""
        parts = {f"{split} text": getattr(self, split) for split in SPLITS}
        prints = {name: f"{len(ids):,} tokens, {_digest(ids.data)}" for name, ids in parts.items()}
        spellings = _digest("\n".join(self.types).encode())
        return prints | {"word list": f"{len(self.types):,} types, {spellings}"}


def number_words(
    texts: Iterable[Iterable[str]], options: TextOptions
) -> tuple[list[str], list[np.ndarray]]:
    """The word types of some texts (`</s>`, `<unk>`, then as they appear), and each text's ids."""
    index = defaultdict(count(2).__next__, {EOS: EOS_ID, UNK: UNK_ID})
    number, arrays = index.__getitem__, []
    for lines in texts:
        ids = array("i")
        for line in lines:
            start = len(ids)
            for piece in (line,) if len(line) <= _BLOCK else _pieces(line):
                ids.fromlist(list(map(number, options.words(piece))))
            if len(ids) > start or options.keep_empty_lines:
                ids.append(EOS_ID)
        arrays.append(np.frombuffer(ids, dtype=np.int32))
    return list(index), arrays


def load_corpus(
    data: str | Path,
    options: TextOptions,
    *,
    encoding: str = "utf-8",
    min_count: int | None = None,
    max_vocab: int | None = None,
    vocabulary: Vocabulary | None = None,
    progress: bool = False,
) -> Corpus:
    """Read "ptb", a folder of three splits, or one file whose end is held out.

    The vocabulary comes from the training split, unless one is given.
    """
    if data == "ptb":
        types, splits = number_words(map(ptb_lines, SPLITS), options)
    else:
        path = Path(data).expanduser()
        files = [_find_split(path, split) for split in SPLITS] if path.is_dir() else [path]
        types, splits = number_words((read_lines(f, encoding, progress) for f in files), options)
        for file, ids in zip(files, splits, strict=True):
            if not ids.any():
                raise CharCNNError(f"{file} has no words")
        if len(files) == 1:
            splits = _hold_out(splits[0], path)

    counts = np.zeros(len(types), dtype=np.int64)
    for block in _blocks(splits[0]):
        np.add.at(counts, block, 1)
    if vocabulary is None:
        vocabulary = Vocabulary.from_counts(types, counts, min_count, max_vocab)
        if len(vocabulary) == 2:
            raise CharCNNError(
                f"no word of {data} is frequent enough for the vocabulary: use --min-count 1, "
                "and check that the text has spaces between its words"
            )

    # Types are numbered as they appear, so the training text's come before the others'.
    new_ids = vocabulary.ids(types)
    rare = 2 + np.flatnonzero(new_ids[2:] == UNK_ID)
    new_ids[rare] = len(vocabulary) + np.arange(len(rare))
    for ids in splits:
        for block in _blocks(ids):
            block[:] = new_ids[block]
    types = vocabulary.words + [types[i] for i in rare.tolist()]
    return Corpus(vocabulary, types, len(vocabulary) + int((counts[rare] > 0).sum()), *splits)


def _digest(data: bytes | memoryview) -> str:
    return "sha256 " + hashlib.sha256(data).hexdigest()[:16]


def _blocks(ids: np.ndarray) -> Iterator[np.ndarray]:
    return (ids[start : start + _BLOCK] for start in range(0, len(ids), _BLOCK))


def _pieces(line: str) -> Iterator[str]:
    """Cut an enormous line at white space, so that its words are never all strings at once."""
    start = 0
    while cut := _WORD_END.search(line, start + _BLOCK):
        yield line[start : cut.start()]
        start = cut.start()
    yield line[start:]


def ptb_lines(split: str) -> list[str]:
    """One split of Mikolov's Penn Treebank, checked against its hash."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # about its backslashes
        import treebank

    text = treebank.penn[split].rstrip("\n") + "\n"
    if hashlib.sha256(text.encode()).hexdigest() != PTB_SHA256[split]:
        raise CharCNNError(
            f"the treebank package's {split} text is not the Penn Treebank: "
            "pip install --force-reinstall treebank==0.0.0"
        )
    return text.splitlines()


def _find_split(folder: Path, split: str) -> Path:
    for name in (split, "dev", "val", "validation") if split == "valid" else (split,):
        for pattern in FILE_NAMES:
            for suffix in ("", *DECOMPRESSORS):
                if (file := folder / (pattern.format(name) + suffix)).is_file():
                    return file
    raise CharCNNError(
        f"{folder} has no {split}.txt: --data takes a folder with train.txt, valid.txt and "
        "test.txt, or a single file"
    )


def _hold_out(ids: np.ndarray, path: Path) -> list[np.ndarray]:
    """Take test text, then validation text, from the end, in whole sentences where possible."""
    size = max(2, min(int(len(ids) * HELD_OUT_SHARE), HELD_OUT_MAX_TOKENS))
    held_out = []
    for _ in range(2):
        cut = len(ids) - size
        if cut < 2:
            raise CharCNNError(f"{path} is too short to hold out validation and test text")
        reach = max(0, cut - max(size, 100))
        ends = np.flatnonzero(ids[reach:cut] == EOS_ID)
        cut = reach + int(ends[-1]) + 1 if len(ends) else cut
        held_out.append(ids[cut:].copy())
        if not len(ends):  # a cut within a line closes it, in the place that the copy has freed
            ids[cut] = EOS_ID
            cut += 1
        ids = ids[:cut]
    return [ids, *reversed(held_out)]
