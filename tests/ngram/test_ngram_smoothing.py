import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.ngram import NgramConfig, NgramModel, estimate
from charcnn_ext.models.ngram.smoothing import _distinct
from charcnn_ext.text import EOS_ID, TextOptions, load_corpus

METHODS = ["kneser-ney", "katz", "add-delta"]


def zipf_tokens(size, vocab_size, seed=0):
    weights = 1 / np.arange(3, vocab_size + 3)
    tokens = np.random.default_rng(seed).choice(vocab_size, size, p=weights / weights.sum())
    return np.append(tokens, EOS_ID).astype(np.int32)


FOUR_LINES = np.array([2, 3, 4, 0, 2, 5, 4, 0, 2, 3, 0, 6, 0], np.int32)
CORPORA = {
    "four lines": (FOUR_LINES, 7),
    "no singletons": (np.tile(FOUR_LINES, 9), 7),
    "one empty line": (np.array([0], np.int32), 2),
    "every word follows every word": (zipf_tokens(3000, 3), 3),
    "zipf with unk": (zipf_tokens(4000, 300), 300),
}


def with_histories(tokens):
    history = []
    for token in tokens.tolist():
        yield tuple(history), token
        history = [] if token == EOS_ID else [*history, token]


@pytest.mark.parametrize("corpus", CORPORA)
@pytest.mark.parametrize("order", [1, 2, 3, 7])
@pytest.mark.parametrize("smoothing", METHODS)
def test_distributions_are_positive_sum_to_one_and_agree_with_scoring(corpus, order, smoothing):
    tokens, vocab_size = CORPORA[corpus]
    model = estimate(tokens, vocab_size, EOS_ID, NgramConfig(order, smoothing))
    text = np.concatenate([tokens[:40], zipf_tokens(40, vocab_size, seed=1)])
    for (history, token), score in zip(with_histories(text), model.log_probs(text), strict=True):
        log_probs = model.next_log_probs(history)
        assert np.isfinite(log_probs).all()
        assert np.exp(log_probs).sum() == pytest.approx(1, abs=1e-6)
        assert log_probs[token] == pytest.approx(score, abs=1e-12)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_add_delta_is_the_textbook_formula(order):
    def events(tokens):
        for history, token in with_histories(tokens):
            yield ("<s>", *history)[max(0, len(history) + 2 - order) :], token

    train, text = zipf_tokens(500, 8), zipf_tokens(200, 8, seed=1)
    joint = Counter(events(train))
    contexts = Counter(context for context, _ in events(train))
    expected = [(joint[event] + 0.3) / (contexts[event[0]] + 0.3 * 8) for event in events(text)]
    model = estimate(train, 8, EOS_ID, NgramConfig(order, "add-delta", 0.3))
    np.testing.assert_allclose(np.exp(model.log_probs(text)), expected, rtol=1e-6)


def test_katz_discounts_small_counts_by_good_turing_and_keeps_large_ones(ptb):
    model = estimate(ptb.train, len(ptb.vocabulary), EOS_ID, NgramConfig(2, "katz"))
    pairs = Counter(zip([EOS_ID, *ptb.train[:-1].tolist()], ptb.train.tolist(), strict=True))
    n = Counter(pairs.values())
    the = ptb.vocabulary.index["the"]
    after_the = {count: word for (first, word), count in pairs.items() if first == the}
    expected_counts = np.exp(model.next_log_probs([the])) * ptb.vocabulary.counts[the]
    common = 6 * n[6] / n[1]
    for r in range(1, 9):
        expected = ((r + 1) * n[r + 1] / n[r] - r * common) / (1 - common) if r <= 5 else r
        assert expected_counts[after_the[r]] == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def ptb():
    return load_corpus("ptb", TextOptions())


def perplexities(corpus, order):
    train, *held_out = map(corpus.targets, (corpus.train, corpus.valid, corpus.test))
    model = estimate(train, len(corpus.vocabulary), EOS_ID, NgramConfig(order))
    return [math.exp(-model.log_probs(ids).mean()) for ids in held_out]


@pytest.mark.parametrize(("order", "kenlm"), [(3, [157.77, 148.28]), (5, [148.01, 141.19])])
def test_kneser_ney_matches_kenlm_on_ptb(ptb, order, kenlm):
    assert perplexities(ptb, order) == pytest.approx(kenlm, abs=0.01)


def test_kneser_ney_matches_kenlm_on_czech():
    folder = Path(os.environ.get("CHARCNN_TEST_DATA", "")) / "corpora" / "cs"
    if not folder.is_dir():
        pytest.skip("needs the corpora under CHARCNN_TEST_DATA")
    corpus = load_corpus(folder, TextOptions())
    assert perplexities(corpus, 4) == pytest.approx([372.42, 327.30], abs=0.01)


@pytest.mark.parametrize("bits", [3, 54, 55, 63])
def test_counting_holds_whether_or_not_positions_fit_beside_the_codes(bits):
    rng = np.random.default_rng(bits)
    codes = rng.choice(rng.integers(1 << bits, size=300), 1000)
    values, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
    np.testing.assert_equal(_distinct(codes), (values, counts, inverse))


def test_arrays_round_trip_and_are_checked():
    model = estimate(FOUR_LINES, 7, EOS_ID, NgramConfig(3))
    arrays = model.arrays()
    loaded = NgramModel.from_arrays(arrays, 7, EOS_ID)
    np.testing.assert_array_equal(loaded.log_probs(FOUR_LINES), model.log_probs(FOUR_LINES))
    keys = arrays["ngram.2.keys"]
    for bad in (keys[::-1], keys[1:], keys + 7, keys + (7 << 32), keys.astype(np.float64)):
        with pytest.raises(ValueError, match="2-grams do not fit"):
            NgramModel.from_arrays(arrays | {"ngram.2.keys": bad}, 7, EOS_ID)
    with pytest.raises(ValueError, match="missing"):
        NgramModel.from_arrays({}, 7, EOS_ID)


@pytest.mark.parametrize(
    "setting", [{"order": 0}, {"order": 99}, {"delta": 0}, {"delta": math.nan}, {"smoothing": "x"}]
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(CharCNNError, match=next(iter(setting))):
        NgramConfig(**setting)
