import json

import numpy as np
import pytest
import torch

from charcnn_ext import load
from charcnn_ext.inference.plots import plot_curves, plot_ngrams
from charcnn_ext.inference.spelling import Convolution


@pytest.mark.parametrize("kind", ["char", "word", "morph"])
@pytest.mark.parametrize("before_highway", [False, True])
def test_neighbors_are_the_nearest_embeddings(run, kind, before_highway):
    lm = load(run(kind))
    for query in ["cat"] + ["looooked"] * (kind != "word"):
        words = [word for word in lm.vocabulary.words[2:] if word != query]
        vectors = lm.embed([query, *words], before_highway=before_highway)
        cosines, nearest = torch.cosine_similarity(vectors[:1], vectors[1:]).topk(4)
        found = lm.neighbors(query, 4, before_highway=before_highway)
        assert [word for word, _ in found] == [words[i] for i in nearest]
        assert [cosine for _, cosine in found] == pytest.approx(cosines.tolist(), abs=1e-5)


def test_a_character_model_embeds_any_word_by_its_spelling(run):
    lm = load(run("char"))
    words = ["cat", "CAT", "caat", "cast", "<unk>", "c🙂t", "c中t", "x" * 60_000]
    cat, upper, caat, cast, unk, emoji, hanzi, long = lm.embed(words)
    assert torch.equal(cat, upper)
    assert len({tuple(vector.tolist()) for vector in (cat, caat, cast, unk)}) == 4
    assert torch.equal(emoji, hanzi)
    assert emoji.isfinite().all() and long.isfinite().all()
    before = lm.embed("cat", before_highway=True)
    torch.testing.assert_close(lm.network.encoder.highway(before)[0], cat)
    assert lm.embed([]).shape == (0, 12)


def test_hidden_states_predict_the_next_word(run):
    lm = load(run("char"))
    states = lm.hidden_states("the cat sat")
    assert states.shape == (3, 12)
    word, probability = lm.suggest("the cat")[0]
    probs = lm.network.output.log_prob(states[1]).exp()
    assert probs[lm.vocabulary.index[word]].item() == pytest.approx(probability, rel=1e-5)
    assert lm.hidden_states("").shape == (0, 12)


def test_vectors_can_feed_a_model_in_training(run):
    lm, layer = load(run("char")), torch.nn.Linear(12, 1)
    for features in (lm.embed(["cat"]), lm.hidden_states("cat")):
        (gradient,) = torch.autograd.grad(layer(features).sum(), layer.weight)
        torch.testing.assert_close(gradient, features)


def test_a_filters_best_ngram_is_where_it_peaks_over_the_vocabulary(run):
    lm = load(run("char"))
    words = lm.vocabulary.words[2:]
    pooled, filters = lm.embed(words, before_highway=True), Convolution(lm).filters(3)
    assert [found.width for found in filters] == [1] * 3 + [2] * 4 + [3] * 5
    exact = 0
    for found in filters:
        ngram, value = found.ngrams[0]
        assert len(ngram) == found.width
        holders = pooled[[ngram in f"⟨{word}⟩" for word in words], found.number]
        assert holders.min() >= value - 1e-5
        exact += abs(holders.min() - value) < 1e-5  # unless a window of padding wins
    assert exact > len(filters) / 2


def test_the_ngram_map_groups_shared_ngrams_on_principal_axes(run):
    found = Convolution(load(run("char"))).ngram_map()
    groups = dict(zip(found.ngrams, found.groups, strict=True))
    expected = {"⟨ca": "prefix", "ked⟩": "suffix", "ll-": "hyphenated", "ook": "other"}
    assert {ngram: groups[ngram] for ngram in expected} == expected
    assert "afé" not in groups
    covariance = np.cov(found.points.T)
    assert covariance[0, 0] > covariance[1, 1] > 1e4 * abs(covariance[0, 1])
    pytest.importorskip("matplotlib")
    drawn = plot_ngrams(found).axes[0].collections
    assert sum(len(points.get_offsets()) for points in drawn) == len(groups)


def test_curves_show_each_runs_metrics_under_its_literal_name(run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "_a$\\b$").symlink_to(run("char"))
    figure = plot_curves(["_a$\\b$", run("ngram")])
    figure.savefig(tmp_path / "curves.png")
    rows = map(json.loads, (run("char") / "metrics.jsonl").read_text().splitlines()[:-1])
    axes = figure.axes[0]
    assert list(axes.lines[0].get_ydata()) == [row["valid_ppl"] for row in rows]
    assert [text.get_text() for text in axes.get_legend().texts] == ["_a$\\b$", str(run("ngram"))]
