import bz2
import gzip
import io
import lzma
import sys
import unicodedata

import pytest

from charcnn_ext.errors import CharCNNError
from charcnn_ext.text import TextOptions, corpus, number_words, read_lines

CLEAN = "příliš žluťoučký kůň\n{a} | b + <unk>\nkůň a příliš\n"
TOKENS = "příliš žluťoučký kůň </s> {a} | b + <unk> </s> kůň a příliš </s>".split()  # noqa: SIM905


def tokens(lines, **options):
    types, (ids,) = number_words([lines], TextOptions(**options))
    return [types[i] for i in ids]


def write(tmp_path, data, name="text.txt"):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        "".join("\ufeff" + line for line in CLEAN.splitlines(keepends=True)),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip("\n"),
        "\n" + CLEAN.replace("\n", "\n \n\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\u00a0 "),
        unicodedata.normalize("NFD", CLEAN),
        "".join(f"<s> {line} </s>\n" for line in CLEAN.splitlines()),
        " ".join(f"<s> {line} </s>" for line in CLEAN.splitlines()),
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    assert tokens(read_lines(write(tmp_path, text.encode()))) == TOKENS


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(tmp_path, suffix, module):
    data = module.compress(CLEAN.encode())
    assert tokens(read_lines(write(tmp_path, data, f"a.{suffix}"))) == TOKENS
    for damaged in (data[:-12], CLEAN.encode()):
        with pytest.raises(CharCNNError, match=f"cannot read .*a.{suffix}"):
            list(read_lines(write(tmp_path, damaged, f"a.{suffix}")))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250"])
def test_another_encoding_is_read_only_when_named(tmp_path, encoding):
    path = write(tmp_path, CLEAN.encode(encoding))
    with pytest.raises(CharCNNError, match=r"text\.txt.*--encoding"):
        list(read_lines(path))
    assert tokens(read_lines(path, encoding)) == TOKENS


def test_ascii_in_utf16_is_not_misread(tmp_path):
    with pytest.raises(CharCNNError, match="--encoding"):
        list(read_lines(write(tmp_path, "the cat\n".encode("utf-16-le"))))


def test_unknown_encoding_and_missing_file(tmp_path):
    with pytest.raises(CharCNNError, match="not a known text encoding"):
        list(read_lines(write(tmp_path, b"a"), "klingon"))
    with pytest.raises(CharCNNError, match="No such file"):
        list(read_lines(tmp_path / "absent"))


def test_standard_input_is_utf8_whatever_the_locale_and_stays_open(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode()), "ascii"))
    assert tokens(read_lines("-")) == TOKENS
    assert not sys.stdin.closed
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(CharCNNError, match="standard input: it is closed"):
        list(read_lines("-"))


def test_empty_lines_can_be_sentences():
    assert tokens([" \n", "a\n", "\n"], keep_empty_lines=True) == ["</s>", "a", "</s>", "</s>"]


def test_raw_prose():
    words = TextOptions(lowercase=True, tokenize=True).words("<s> Don't, Émile: 3.14 <unk>! </s>")
    assert words == ["don't", ",", "émile", ":", "3.14", "<unk>", "!"]


@pytest.mark.parametrize("block", range(1, 12))
def test_an_enormous_line_is_cut_without_a_trace(monkeypatch, block):
    line = "<s> one  two </s>  <s> three\tfour </s> \n"
    monkeypatch.setattr(corpus, "_BLOCK", block)
    assert tokens([line]) == ["one", "two", "</s>", "three", "four", "</s>"]
