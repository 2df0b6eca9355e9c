import gzip

import numpy as np
import pytest
import treebank

from charcnn_ext.errors import CharCNNError
from charcnn_ext.text import EOS_ID, IGNORE, UNK_ID, Alphabet, Streams, TextOptions, load_corpus
from charcnn_ext.text.spelling import END, PAD, START


def read(tmp_path, train, valid="a b\n", test="a\n", **options):
    for split, text in {"train": train, "valid": valid, "test": test}.items():
        (tmp_path / f"{split}.txt").write_text(text)
    return load_corpus(tmp_path, TextOptions(), **options)


def test_penn_treebank():
    ptb = load_corpus("ptb", TextOptions())
    assert [len(ptb.train), len(ptb.valid), len(ptb.test)] == [929_589, 73_760, 82_430]
    assert len(ptb.vocabulary) == len(ptb.types) == 10_000
    assert ptb.train.dtype == np.int32
    assert Alphabet.from_words(ptb.types).width == 21


def test_a_changed_treebank_is_refused(monkeypatch):
    monkeypatch.setitem(treebank.penn, "train", " other text \n")
    with pytest.raises(CharCNNError, match="not the Penn Treebank"):
        load_corpus("ptb", TextOptions())


def test_rare_words_keep_their_spelling_and_are_unknown_targets(tmp_path):
    corpus = read(tmp_path, "b a once a\nb a\n", valid="a new new\n")
    assert corpus.vocabulary.words == ["</s>", "<unk>", "a", "b"]
    assert corpus.vocabulary.counts.tolist() == [2, 1, 3, 2]
    assert corpus.types[4:] == ["once", "new"]
    assert corpus.num_train_types == 5
    assert corpus.valid.tolist() == [2, 5, 5, EOS_ID]
    assert corpus.targets(corpus.valid).tolist() == [2, UNK_ID, UNK_ID, EOS_ID]


@pytest.mark.parametrize(
    ("train", "options", "words"),
    [
        ("a a a b b c <unk>", {}, "abc"),
        ("a a a b b c", {"min_count": 1}, "abc"),
        ("a a a b b c <unk>", {"min_count": 3}, "a"),
        ("c b b a a a", {"min_count": 1, "max_vocab": 4}, "ab"),
    ],
)
def test_cutting_the_vocabulary(tmp_path, train, options, words):
    corpus = read(tmp_path, train, **options)
    assert corpus.vocabulary.words[2:] == list(words)
    assert corpus.vocabulary.counts.tolist() == np.bincount(corpus.targets(corpus.train)).tolist()


@pytest.mark.parametrize("name", ["ptb.{}.txt", "wiki.{}.tokens", "wiki.{}.raw.gz"])
def test_usual_file_names(tmp_path, name):
    for repeats, split in enumerate(["test", "valid", "train"], 1):
        encode = gzip.compress if name.endswith("gz") else bytes
        (tmp_path / name.format(split)).write_bytes(encode(b"a\n" * repeats))
    corpus = load_corpus(tmp_path, TextOptions())
    assert [len(corpus.train), len(corpus.valid), len(corpus.test)] == [6, 4, 2]


def test_refusals_name_the_cause(tmp_path):
    with pytest.raises(CharCNNError, match=r"has no train\.txt"):
        load_corpus(tmp_path, TextOptions())
    with pytest.raises(CharCNNError, match=r"valid\.txt has no words"):
        read(tmp_path, "a a", valid=" \n\n")
    with pytest.raises(CharCNNError, match="--min-count 1"):
        read(tmp_path, "a b c")
    with pytest.raises(CharCNNError, match="too short"):
        load_corpus(tmp_path / "test.txt", TextOptions())


@pytest.mark.parametrize("separator", ["\n", " "])
def test_one_file_is_split_without_losing_or_sharing_a_word(tmp_path, separator):
    words = [f"w{i}" for i in range(3000)]
    (tmp_path / "all").write_text(
        separator.join(" ".join(words[i : i + 3]) for i in range(0, 3000, 3))
    )
    corpus = load_corpus(tmp_path / "all", TextOptions(), min_count=1)
    splits = corpus.train, corpus.valid, corpus.test
    assert [corpus.types[i] for i in np.concatenate(splits) if i != EOS_ID] == words
    assert all(ids[-1] == EOS_ID for ids in splits)
    assert all(0.045 < len(ids) / sum(map(len, splits)) < 0.055 for ids in splits[1:])
    assert len(corpus.vocabulary) == 2 + np.count_nonzero(corpus.train)


def test_spelling():
    alphabet = Alphabet.from_words(["</s>", "<unk>", "ab", "{|+"])
    assert (alphabet.chars, alphabet.width) == ("+ab{|", 5)
    assert alphabet.spell(["a", "a😀b", "abababab", "", "<unk>", "</s>"]).tolist() == [
        [START, 6, END, PAD, PAD],
        [START, 6, PAD, 7, END],
        [START, 6, 7, 6, END],
        [START, END, PAD, PAD, PAD],
        [START, 3, END, PAD, PAD],
        [START, 4, END, PAD, PAD],
    ]
    assert alphabet.spell([]).shape == (0, 5)
    assert Alphabet.from_words(["a" * 60_000 + "z"]) == Alphabet("a", 65)


@pytest.mark.parametrize(("tokens", "batch_size", "steps"), [(100, 4, 7), (3, 8, 35), (24, 2, 3)])
def test_streams_predict_every_token_once_from_the_one_before(tokens, batch_size, steps):
    ids = np.arange(2, tokens + 2, dtype=np.int32)
    halves = [Streams(ids, tokens + 2, batch_size, steps, part=i, parts=2) for i in range(2)]
    inputs, targets = np.concatenate([np.concatenate(list(half), 1) for half in halves], 2)
    real = targets.T != IGNORE
    assert targets.T[real].tolist() == ids.tolist()
    assert inputs.T[real].tolist() == [EOS_ID, *ids[:-1]]
    assert halves[0].tokens_before(1) == real[:, :steps].sum()


@pytest.mark.parametrize(("spell_rare", "rare_input"), [(False, UNK_ID), (True, 9)])
def test_rare_words_in_streams(spell_rare, rare_input):
    inputs, targets = Streams(np.array([2, 9, 0], np.int32), 3, 1, 5, spell_rare)[0]
    assert inputs[:, 0].tolist() == [EOS_ID, 2, rare_input]
    assert targets[:, 0].tolist() == [2, UNK_ID, EOS_ID]


@pytest.mark.parametrize("lines", [1, 19, 333])
def test_shuffled_streams_hold_each_line_once_and_in_its_passage(lines):
    ids = np.concatenate([[line + 2] * (line % 4 + 1) + [EOS_ID] for line in range(lines)])
    streams = Streams(ids, 1000, 3, 7)

    def read(seed):
        streams.shuffle(seed)
        inputs, targets = (np.concatenate(x).T for x in zip(*streams, strict=True))
        text = targets[targets >= 0]
        assert inputs[targets >= 0].tolist() == [EOS_ID, *text[:-1]]
        return [tuple(line) for line in np.split(text, np.flatnonzero(text == EOS_ID)[:-1] + 1)]

    shuffled = read((0, 1))
    assert sorted(shuffled) == [(n + 2,) * (n % 4 + 1) + (EOS_ID,) for n in range(lines)]
    if lines > 100:
        assert read((0, 2)) != shuffled == read((0, 1))
        assert 10 < np.count_nonzero(np.diff([line[0] for line in shuffled]) != 1) < 18
