import itertools
import json
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import numpy as np
import pytest
import torch

from charcnn_ext import load
from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference import model, neural, word_cache
from charcnn_ext.ops import reference_backend

NEURAL = ["char", "spelling", "word", "morph", "window", "rnn"]


def awkward_sentences(count):
    """Shared beginnings, repeats, unknown words, empty lines and very unequal lengths."""
    rng, words = random.Random(0), ["the", "cat", "sat", "looked", "looooked", "🙂", "</s>"]
    sentences = [rng.choices(words, k=rng.choice([0, 1, 2, 5, 9, 70])) for _ in range(count)]
    variants = [[*words[: rng.randrange(10)], "cat", "sat"] for words in sentences]
    return [" ".join(words) for words in sentences + variants + sentences[:3]]


@torch.no_grad()
def plain_log_probs(lm, words):
    """One stream through the training model, in plain PyTorch and without any cache."""
    network, index = lm.network, torch.arange(len(words))[:, None]
    with reference_backend():
        features = network.input_features(["</s>", *words[:-1]])
        hidden, _ = network.hidden(features, index, network.start_state(1))
        log_probs = network.output.log_prob(hidden[:, 0])
    return log_probs[range(len(words)), lm.vocabulary.ids(words).tolist()].double().numpy()


def spelling_cost(lm, word):
    alphabet = set("".join(lm.vocabulary.words[2:]))
    return 0 if word in lm.vocabulary else (len(word) + 1) * math.log(len(alphabet) + 1)


@pytest.mark.parametrize("kind", NEURAL)
def test_scores_are_the_networks_own_less_spelling(run, kind):
    lm = load(run(kind))
    for score in lm.score(awkward_sentences(8)):
        expected = plain_log_probs(lm, score.words) - [spelling_cost(lm, w) for w in score.words]
        np.testing.assert_allclose(score.token_log_probs, expected, atol=2e-4)
        assert score.log_prob == pytest.approx(sum(score.token_log_probs))
        assert score.tokens == len(score.words)
        assert score.unknown == sum(word not in lm.vocabulary for word in score.words)


@pytest.mark.parametrize("kind", NEURAL)
@pytest.mark.parametrize("lead_in", [1, 100])
def test_a_long_text_in_lanes_is_still_one_stream(run, kind, lead_in, monkeypatch):
    """One token is too short a lead-in, so that lanes have to be read again."""
    for name, value in {"MIN_LANE": 100, "LEAD_IN": lead_in, "TILE": 64}.items():
        monkeypatch.setattr(neural, f"{name}_TOKENS", value)
    lm, types = load(run(kind)), ["</s>", "the", "cat", "sat", "looooked"]
    ids = np.random.default_rng(0).integers(len(types), size=413)
    expected = plain_log_probs(lm, [types[i] for i in ids])
    output = lm.network.output
    with mock.patch.object(output, "target_log_prob", wraps=output.target_log_prob) as predict:
        np.testing.assert_allclose(lm.stream_log_probs(types, ids), expected, atol=2e-4)
    widths = {call.args[1].shape[1] for call in predict.call_args_list}
    assert widths == {4, 1} if lead_in == 1 else 4 in widths
    assert widths == {4} or (kind, lead_in) != ("window", 100)


@pytest.mark.parametrize(
    ("forget_bias", "fewest", "most"), [(-2, 1, 100), (2.5, 101, 600), (30, 1200, 1200)]
)
def test_a_lane_is_read_again_only_until_it_agrees(run, forget_bias, fewest, most, monkeypatch):
    """One cell forgets at once, slowly or never. The three later lanes hold 1,200 tokens."""
    for name, value in {"MIN_LANE": 400, "LEAD_IN": 1, "TILE": 16}.items():
        monkeypatch.setattr(neural, f"{name}_TOKENS", value)
    lm, types = load(run("word", noise=0), warm_up=False), ["</s>", "the", "cat", "sat"]
    lstm, size = lm.network.context, lm.network.config.hidden_size
    lstm.bias_ih_l1.data[size] = forget_bias
    lstm.bias_ih_l1.data[2 * size] = 0.3
    lm.network.output.weight.data[:, 0] = torch.linspace(-3, 3, len(lm.vocabulary))
    ids = np.random.default_rng(0).integers(len(types), size=1600)
    expected = plain_log_probs(lm, [types[i] for i in ids])
    output = lm.network.output
    with mock.patch.object(output, "target_log_prob", wraps=output.target_log_prob) as predict:
        np.testing.assert_allclose(lm.stream_log_probs(types, ids), expected, atol=2e-4)
    again = sum(call.args[1].numel() for call in predict.call_args_list) - len(ids)
    assert fewest <= again <= most


def neural_results(folder, data):
    lm = load(folder)
    scores = lm.perplexity(data / "test.txt"), lm.score(["the looooked cat sat"])
    vectors = lm.embed(["cat"]).tolist(), lm.neighbors("cat"), lm.hidden_states("a").tolist()
    return scores, vectors, lm.suggest("the"), lm.generate(seed=0)


@pytest.mark.parametrize("kind", NEURAL)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_default_dtype_changes_no_result(run, data, kind, dtype, set_default_dtype):
    expected = neural_results(run(kind), data)
    set_default_dtype(dtype)
    assert neural_results(run(kind), data) == expected


@pytest.mark.parametrize("kind", NEURAL)
def test_the_default_device_changes_no_result(run, data, kind):
    expected = neural_results(run(kind), data)
    with torch.device("meta"):
        assert neural_results(run(kind), data) == expected


@pytest.mark.parametrize("text", [None, float("nan"), 7, b"the", ["the", "cat"]])
def test_only_strings_are_text(run, text):
    lm = load(run("char"))
    lists = [lambda x: lm.score(["the", x]), lambda x: lm.embed(["the", x])]
    for call in [*lists, lm.neighbors, lm.suggest, lm.generate, lm.hidden_states]:
        with pytest.raises(TypeError, match=f"as a str, received {type(text).__name__}"):
            call(text)


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_a_model_can_be_sent_to_another_process(run, kind, dumps):
    def results(lm):
        return lm.score(["the looooked cat sat"]), lm.suggest("the"), lm.generate(seed=0)

    alone = load(run(kind), warm_up=False)
    for lm in (alone, load(run(kind), warm_up=False).mix(load(run("ngram")), weight=0.3)):
        expected = results(lm)
        assert results(pickle.loads(dumps(lm))) == expected
        assert results(lm) == expected
    if kind != "ngram":
        assert not any(weight.is_shared() for weight in alone.network.parameters())


def test_sentences_share_the_work_of_their_common_beginning(run, monkeypatch):
    monkeypatch.setattr(neural, "TILE_TOKENS", 16)
    lm, endings = load(run("word")), list(itertools.product(["the", "cat", "sat"], repeat=2))
    output = lm.network.output
    with mock.patch.object(output, "target_log_prob", wraps=output.target_log_prob) as predict:
        lm.score(f"the cat sat {one} {two}" for one, two in endings)
    assert sum(len(call.args[0]) for call in predict.call_args_list) == 4 + 3 + 9


def test_a_score_depends_on_neither_neighbours_nor_batch_nor_cache(run, kind, monkeypatch):
    sentences, lm = awkward_sentences(15), load(run(kind))
    alone = [lm.score([sentence])[0].log_prob for sentence in sentences]
    monkeypatch.setattr(neural, "TILE_TOKENS", 8)
    monkeypatch.setattr(model, "BATCH_CHARS", 700)
    monkeypatch.setattr(word_cache, "MAX_ROWS", 4)
    cold = load(run(kind), warm_up=False)
    together = [score.log_prob for score in cold.score(reversed(sentences))]
    assert together[::-1] == pytest.approx(alone, rel=1e-5)


def test_threads_can_share_a_model_whose_cache_overflows(run, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_ROWS", 5)
    sentences, lm = awkward_sentences(20), load(run("spelling"), warm_up=False)
    expected = [score.log_prob for score in lm.score(sentences)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda sentence: lm.score(sentence)[0].log_prob, sentences))
    assert found == pytest.approx(expected, rel=1e-5)


def test_the_callers_autocast_does_not_reach_the_scores(run):
    sentences = awkward_sentences(20)
    with torch.autocast("cpu", torch.bfloat16):
        scores = load(run("char")).score(sentences)
    assert scores == load(run("char")).score(sentences)


def test_an_endless_stream_is_scored_as_it_comes(run):
    scores = load(run("ngram")).iter_scores(itertools.repeat("the cat"))
    assert next(scores).words == ["the", "cat", "</s>"]


def test_nonsense_does_not_outscore_a_plausible_word(run, tmp_path):
    lm = load(run("ngram"))
    plausible, short, long, marked = lm.score(["the dog", "the x", "the xqzzy", "the <unk>"])
    assert marked.log_prob > short.log_prob > long.log_prob
    assert plausible.log_prob > short.log_prob
    assert (plausible.unknown, long.unknown, marked.unknown) == (0, 1, 1)
    (tmp_path / "text").write_text("the xqzzy")
    assert lm.perplexity(tmp_path / "text") == pytest.approx(math.exp(-marked.log_prob / 3))


def test_text_is_read_as_in_training(run):
    variants = ["a café saw", "\ufeff A\tCAFE\u0301\u00a0saw\r\n", "<s> a café saw </s>"]
    first, *others = load(run("char")).score(variants)
    assert others == [first, first]
    assert first.unknown == 0


@pytest.mark.parametrize("kind", ["char", "spelling", "ngram"])
def test_perplexity_is_what_training_reported(run, data, kind, monkeypatch):
    folder = run(kind, noise=0)
    monkeypatch.setattr(neural, "TILE_TOKENS", 50)
    reported = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    result = load(folder).evaluate(data / "test.txt")
    assert result.perplexity == pytest.approx(reported["test_ppl"], rel=1e-5)
    assert (result.tokens, result.unknown) == (reported["test_tokens"], 2)


def test_perplexity_reads_one_stream_and_its_bands_add_up(run, data, monkeypatch):
    monkeypatch.setattr(neural, "TILE_TOKENS", 50)
    lm = load(run("spelling"))
    words = (data / "test.txt").read_text(encoding="utf-8").replace("\n", " </s> ").split()
    log_probs, result = plain_log_probs(lm, words), lm.evaluate(data / "test.txt")
    assert result.perplexity == pytest.approx(math.exp(-log_probs.mean()), rel=1e-5)
    assert sum(band.tokens for band in result.by_frequency.values()) == len(words)
    counts = lm.vocabulary.counts[lm.vocabulary.ids(words)]
    in_band = log_probs[(counts >= 10) & (counts < 100)]
    band = result.by_frequency["10-99"]
    assert (band.tokens, band.perplexity) == pytest.approx((len(in_band), np.exp(-in_band.mean())))


def test_a_mixture_has_the_best_weight_for_its_validation_text(run, data):
    valid, first, second = data / "valid.txt", load(run("char", noise=0)), load(run("word"))
    mixture = first.mix(second, valid=valid)
    others = [0, 1, *np.clip([mixture.weight - 0.01, mixture.weight + 0.01], 0, 1)]
    perplexities = [first.mix(second, weight=weight).perplexity(valid) for weight in others]
    assert mixture.perplexity(valid) <= min(perplexities) * (1 + 1e-6)
    assert perplexities[:2] == pytest.approx([second.perplexity(valid), first.perplexity(valid)])


def test_mixing_with_an_arpa_file_matches_words_by_spelling(run, tmp_path):
    lm = load(run("char"))
    words = sorted(lm.vocabulary.words)
    probs = dict(zip(words, np.random.default_rng(0).dirichlet([1] * len(words)), strict=True))

    def unigram_model(words):
        lines = [f"{math.log10(probs[word])}\t{word}" for word in words]
        text = "\n".join(["\\data\\", f"ngram 1={len(words)}", "\\1-grams:", *lines, "\\end\\"])
        (tmp_path / "model.arpa").write_text(text, encoding="utf-8")
        return load(tmp_path / "model.arpa")

    mixture = lm.mix(unigram_model(words), weight=0.25)
    expected = {word: 0.25 * p + 0.75 * probs[word] for word, p in lm.suggest("the", k=99)}
    assert dict(mixture.suggest("the", k=99)) == pytest.approx(expected, rel=1e-5)
    assert mixture.score("the cat")[0].token_log_probs[1] == pytest.approx(np.log(expected["cat"]))
    with pytest.raises(CharCNNError, match="same vocabulary"):
        lm.mix(unigram_model(words[:-1]), weight=0.5)
