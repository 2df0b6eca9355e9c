import math

import numpy as np
import pytest

from charcnn_ext import load
from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference.sampling import Sampler
from charcnn_ext.ops import reference_backend


def test_suggestions_are_the_probabilities_that_scoring_uses(run, kind):
    lm, context = load(run(kind)), "the looooked cat sat"
    found = lm.suggest(context, k=10_000)
    assert {word for word, _ in found} == set(lm.vocabulary.words) - {"<unk>"}
    words = [word for word, _ in found] + ["<unk>"]
    scored = [math.exp(s.token_log_probs[4]) for s in lm.score(f"{context} {w}" for w in words)]
    assert [p for _, p in found] == pytest.approx(scored[:-1], rel=1e-4)
    assert [p for _, p in found] == sorted((p for _, p in found), reverse=True)
    assert sum(scored) == pytest.approx(1, abs=1e-5)
    assert lm.suggest(context, k=3) == found[:3]


def test_a_state_goes_on_word_by_word_and_can_branch(run, kind):
    lm = load(run(kind))
    state = lm.state("a bird </s>")
    for word in ["the", "", "cat", "sat"]:
        state.after("dog")
        state = state.after(word)
    assert dict(state.suggest()) == pytest.approx(dict(lm.suggest("a bird\nthe cat sat")), rel=1e-4)


def test_completions(run):
    lm = load(run("char"))
    everything = lm.suggest("the", k=99)
    expected = [pair for pair in everything if pair[0] in ("cat", "cats", "café")]
    assert lm.suggest("the", prefix="CA") == expected
    assert [word for word, _ in lm.suggest("a", prefix="cafe\u0301")] == ["café"]
    assert lm.suggest("the", prefix="<") == lm.suggest("the", prefix="zz") == []


def test_generation_repeats_with_its_seed_and_keeps_its_limits(run, kind):
    lm = load(run(kind))
    options = {"sentences": 20, "max_words": 4, "temperature": 3}
    text = lm.generate("the zebra", seed=1, **options)
    assert text == lm.generate("the zebra", seed=1, **options)
    assert text != lm.generate("the zebra", seed=2, **options)
    assert text.startswith("the zebra")
    lines = [line.split() for line in text.removeprefix("the zebra").split("\n")]
    assert len(lines) == 20
    assert max(map(len, lines)) == 4
    assert set(sum(lines, [])) <= set(lm.vocabulary.words[2:])  # noqa: RUF017


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 4, "top_p": 0.9}])
def test_the_kernels_draw_the_words_that_the_reference_draws(run, kind, options):
    lm = load(run(kind))
    text = lm.generate(sentences=5, max_words=8, seed=0, **options)
    with reference_backend():
        assert lm.generate(sentences=5, max_words=8, seed=0, **options) == text


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}])
def test_greedy_generation_follows_the_best_suggestion(run, greedy):
    lm, text = load(run("ngram")), "my"
    while (word := lm.suggest(text)[0][0]) != "</s>":
        text += " " + word
    assert lm.generate("my", **greedy) == text


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(1, None, 1), [0, 1, 4, 0, 2, 3]),
        (Sampler(0.5, None, 1), [0, 1, 16, 0, 4, 9]),
        (Sampler(1e-320, None, 1), [0, 0, 1, 0, 0, 0]),
        (Sampler(1, 3, 1), [0, 0, 4, 0, 2, 3]),
        (Sampler(1, None, 0.65), [0, 0, 4, 0, 0, 3]),
        (Sampler(1, 2, 0.5), [0, 0, 1, 0, 0, 0]),
    ],
)
def test_sampling_frequencies(sampler, weights):
    log_probs = np.array([-np.inf, *np.log([0.1, 0.4]), -np.inf, *np.log([0.2, 0.3])])
    rng, expected = np.random.default_rng(0), np.array(weights) / sum(weights)
    found = np.bincount([sampler.draw(log_probs, rng) for _ in range(3000)], minlength=6) / 3000
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert not found[expected == 0].any()


@pytest.mark.parametrize(
    "option",
    [{"temperature": math.nan}, {"top_k": 0}, {"top_p": 0}, {"sentences": 0}, {"seed": -1}],
)
def test_bad_generation_options_are_refused(run, option):
    with pytest.raises(CharCNNError, match=next(iter(option)).replace("_", "-")):
        load(run("ngram")).generate(**option)
