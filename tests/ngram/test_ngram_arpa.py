import gzip
import math

import numpy as np
import pytest

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.ngram import NgramConfig, arpa, estimate
from charcnn_ext.text import EOS_ID, Vocabulary

VOCABULARY = Vocabulary(["</s>", "<unk>", "the", "žluť", "\\end\\", "-1.5", "🙂", *"abcdefgh"])

# Laid out as lmplz does it: <unk> first, 0 for <s>, n-grams in order of their last word.
FOREIGN = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-1.5\t<unk>\t0
0\t<s>\t-0.25
-0.75\t</s>\t0
-0.5\tcafé\t-0.125
-0.625\tnoir\t-0.375

\\2-grams:
-0.2\tnoir </s>\t0
-0.1\t<s> café\t-0.0625
-0.3\tcafé noir\t-0.5

\\3-grams:
-0.05\t<s> café noir

\\end\\
"""
FOREIGN_SCORES = {
    "café noir </s>": [-0.1, -0.05, -0.5 - 0.2],
    "noir café </s>": [-0.25 - 0.625, -0.375 - 0.5, -0.125 - 0.75],
    "café thé </s>": [-0.1, -0.0625 - 0.125 - 1.5, -0.75],
}


def random_text(seed, size):
    tokens = np.random.default_rng(seed).zipf(1.3, size) % len(VOCABULARY)
    return np.append(tokens, EOS_ID).astype(np.int32)


@pytest.fixture(params=["kneser-ney", "katz", "add-delta"])
def smoothing(request):
    return request.param


@pytest.fixture(params=[1, 2, 5])
def exported(request, smoothing, tmp_path, monkeypatch):
    monkeypatch.setattr(arpa, "BLOCK_LINES", 50)
    config = NgramConfig(request.param, smoothing)
    model = estimate(random_text(0, 2000), len(VOCABULARY), EOS_ID, config)
    with (tmp_path / "model.arpa").open("wb") as file:
        arpa.write_arpa(file, model, VOCABULARY)
    return model, tmp_path / "model.arpa"


def test_round_trip_is_exact(exported):
    model, path = exported
    loaded, vocabulary = arpa.read_arpa(path)
    assert vocabulary.words == VOCABULARY.words
    np.testing.assert_equal(loaded.arrays(), model.arrays())


def test_kenlm_gives_the_same_scores(exported):
    kenlm = pytest.importorskip("kenlm")
    model, path = exported
    tokens = random_text(1, 500)
    lines = " ".join(VOCABULARY.words[token] for token in tokens).split("</s>")[:-1]
    peer = kenlm.Model(str(path))
    expected = [score for line in lines for score, _, _ in peer.full_scores(line)]
    np.testing.assert_allclose(model.log_probs(tokens) / math.log(10), expected, atol=2e-6)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "# a comment\n\n" + text.replace("\t", "  ").rstrip(),
        lambda text: text.replace("\t0\n", "\n").replace("<unk>", "<UNK>"),
        lambda text: text.replace("é", "e\u0301"),
        lambda text: text.replace("2=3", "2=5").replace(
            "-0.2\t", "-1\t</s> <s>\t-1\n-1\t<s> <s>\t-1\n-0.2\t"
        ),
    ],
    ids=["plain", "windows", "spaces", "terse", "decomposed", "across lines"],
)
def test_reads_other_toolkits_files(tmp_path, save):
    path = tmp_path / "model.arpa.gz"
    path.write_bytes(gzip.compress(save(FOREIGN).encode()))
    model, vocabulary = arpa.read_arpa(path)
    for line, expected in FOREIGN_SCORES.items():
        scores = model.log_probs(vocabulary.ids(line.split())) / math.log(10)
        np.testing.assert_allclose(scores, expected, atol=1e-7)


@pytest.mark.parametrize(("unigram", "log10_prob"), [("-inf\t<unk>", -99), ("-1\tother", -100)])
def test_an_impossible_or_absent_unk_keeps_scores_finite(tmp_path, unigram, log10_prob):
    path = tmp_path / "model.arpa"
    path.write_text(FOREIGN.replace("-1.5\t<unk>", unigram), encoding="utf-8")
    model, vocabulary = arpa.read_arpa(path)
    scores = model.log_probs(vocabulary.ids(["thé", "</s>"])) / math.log(10)
    np.testing.assert_allclose(scores, [log10_prob - 0.25, -0.75])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "data", "not a model"),
        ("\\data\\", "mmap lm\0", "not a model"),
        ("\\end\\\n", "", "truncated"),
        ("ngram 1=5", "ngram 1=5000000000", "truncated"),
        ("ngram 2=3", "ngram 2=2", r"line 16: expected \\3-grams:"),
        ("ngram 2=3", "ngram 2=4", "line 17: expected a log-probability"),
        ("-0.3\tcafé noir", "-0.3\tcafé vert", "line 16: .*vert"),
        ("-0.3\t", "nan\t", "line 16"),
        ("-0.3\t", "-0,3\t", "line 16"),
        ("<s> café noir", "<s> noir noir", "line 19: .*context"),
        ("noir </s>", "café noir", "occurs twice"),
        ("\tnoir\t", "\tcafé\t", "occurs twice"),
        ("\t</s>\t", "\tend\t", "lack </s>"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, old, new, message):
    path = tmp_path / "model.arpa"
    path.write_text(FOREIGN.replace(old, new), encoding="utf-8")
    with pytest.raises(CharCNNError, match=message):
        arpa.read_arpa(path)
