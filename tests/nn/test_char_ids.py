import pytest
import torch

from charcnn_ext import Alphabet, char_ids


def elmo_row(body):
    return [259, *body, 260] + [261] * (48 - len(body))


@pytest.mark.parametrize("scheme", ["elmo", "character-bert"])
def test_bytes(scheme):
    words = ["the", "", "é", "a\0", "x" * 48, "x" * 49, "x" + "語" * 20, "🙂", "the", "<unk>"]
    ids = char_ids(words, scheme)
    assert ids.dtype == torch.int64
    assert ids.tolist() == [elmo_row([byte + 1 for byte in word.encode()[:48]]) for word in words]
    assert torch.equal(char_ids(["th\udcffe"], scheme), ids[:1])


def test_special_words():
    elmo, bert = ["<S>", "</S>"], ["[CLS]", "[SEP]", "[MASK]", "[PAD]"]
    marks = [elmo_row([mark]) for mark in (257, 258, 262)]
    assert char_ids(elmo, "elmo").tolist() == marks[:2]
    assert char_ids(bert, "character-bert").tolist() == [*marks, [0] * 50]
    assert char_ids(bert, "elmo")[:, 1].tolist() == [ord("[") + 1] * 4


def test_papers_scheme():
    alphabet = Alphabet.from_words(["cab", "ab"])
    ids = char_ids(["ab", "ccccc", "a?"], alphabet)
    assert ids.dtype == torch.int64
    assert ids.tolist() == [[1, 5, 6, 2, 0], [1, 7, 7, 7, 2], [1, 5, 0, 2, 0]]


@pytest.mark.parametrize("scheme", ["elmo", Alphabet("abc", 6)])
def test_sentences_are_filled_with_absent_words(scheme):
    sentences = [["a", "bc"], [], ("c", "a", "")]
    ids = char_ids(iter(sentences), scheme)
    assert ids.shape[:2] == (3, 3)
    for rows, sentence in zip(ids, sentences, strict=True):
        assert torch.equal(rows[: len(sentence)], char_ids(sentence, scheme))
        assert not rows[len(sentence) :].any()
    assert char_ids([[]], scheme).shape == (1, 0, ids.shape[2])


@pytest.mark.parametrize("words", ["a text", ["a", ["b"]], [["a", 3]], [b"a"], [3], [[["a"]]]])
def test_not_words(words):
    with pytest.raises(TypeError, match="words: expected"):
        char_ids(words, "elmo")


def test_unknown_scheme():
    with pytest.raises(
        ValueError, match="'elmo', 'character-bert' or an Alphabet, received 'bert'"
    ):
        char_ids(["a"], "bert")
