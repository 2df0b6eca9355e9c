import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.saved import load_model
from charcnn_ext.text import EOS_ID, Streams, TextOptions, load_corpus
from charcnn_ext.training import configure, loop
from charcnn_ext.training.clustering import cluster_by_usage
from charcnn_ext.training.optimizers import AdamW, Average
from charcnn_ext.training.recipes import PRESETS

QUICK = {"optimizer": "adamw", "lr": 0.03, "init_scale": 0.3, "dropout": 0.1, "epochs": 3}
QUICK |= {"warmup_steps": 0}


def script_validation(monkeypatch, perplexities):
    values = iter(perplexities)
    monkeypatch.setattr(loop.Evaluation, "__call__", lambda self: (next(values), self.model.start))


@pytest.mark.parametrize("softmax", ["full", "hierarchical"])
@pytest.mark.parametrize("model", [name for name in PRESETS if not name.endswith("large")])
def test_presets_learn(runs, model, softmax):
    result = runs.train(model=model, softmax=softmax, **QUICK)
    assert result.test_ppl < 5  # word frequencies alone give 8.3, and the source 2.3
    assert result.test_tokens == 100
    assert runs.metrics()[-1] == {"test_ppl": result.test_ppl, "test_tokens": 100}


def test_steps_equal_the_papers_recipe_written_out(runs):
    """Plain torch layers: loss summed over steps, clipped to a norm, state carried."""
    options = {"dropout": 0.0, "clip": 1.5, "init_scale": 0.3}
    runs.train("start", lr=1e-12, max_steps=1, **options)
    runs.train("end", max_steps=3, **options)
    model, lexicon = load_model(runs.root / "start")
    chars, highway = model.encoder.chars, model.encoder.highway.layers[0]
    lstm = nn.LSTM(12, 12, 2)
    lstm.load_state_dict(model.context.state_dict())
    model.context = lstm
    spellings = torch.from_numpy(lexicon.alphabet.spell(lexicon.vocabulary.words)).long()
    streams = Streams(load_corpus(runs.data, TextOptions()).train, len(spellings), 4, 8)
    state, norms = None, []
    for batch in range(3):
        inputs, targets = map(torch.from_numpy, streams[batch])
        x = nn.functional.embedding(spellings[inputs.flatten()], chars.embedding.weight, 0).mT
        x = [nn.functional.conv1d(x, c.weight, c.bias).tanh().max(2).values for c in chars.convs]
        x = torch.cat(x, 1)
        hidden, gate = nn.functional.linear(x, highway.weight, highway.bias).chunk(2, 1)
        x = gate.sigmoid() * hidden.relu() + (1 - gate.sigmoid()) * x
        x, state = lstm(x.view(8, 4, -1), state)
        logits = nn.functional.linear(x.flatten(0, 1), model.output.weight, model.output.bias)
        (nn.functional.cross_entropy(logits, targets.flatten()) * 8).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.5))
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        model.zero_grad()
        state = tuple(part.detach() for part in state)
    assert max(norms) > 1.5
    trained = dict(load_model(runs.root / "end")[0].named_parameters())
    torch.testing.assert_close(trained, dict(model.named_parameters()))


@pytest.mark.parametrize("softmax", ["full", "hierarchical"])
def test_the_reference_backend_tracks_the_kernels(runs, softmax):
    for backend in ("fused", "reference"):
        runs.train(backend, backend=backend, softmax=softmax, dropout=0.0, lr=0.1, tying=0.3)
    for fused, reference in zip(runs.metrics("fused"), runs.metrics("reference"), strict=True):
        for name in fused.keys() & {"train_ppl", "valid_ppl", "test_ppl"}:
            assert fused[name] == pytest.approx(reference[name], rel=1e-4)


@pytest.mark.parametrize("softmax", ["full", "hierarchical"])
def test_a_head_start_is_the_unigram_model(runs, softmax):
    result = runs.train(softmax=softmax, head_start=True, init_scale=1e-6, lr=1e-12, max_steps=1)
    model, lexicon = load_model(result.folder)
    counts = torch.from_numpy(lexicon.vocabulary.counts + 1.0).float()
    torch.testing.assert_close(model.output.log_prob(torch.zeros(12)).exp(), counts / counts.sum())
    assert not model.encoder.chars.embedding.weight[0].any()


def test_tuned_dropout_follows_the_length_of_the_run_unless_given():
    def dropout(**options):
        return configure(recipe="tuned", **options).dropouts.dropout

    assert dropout(epochs=8) < dropout() == dropout(epochs=200) < dropout(model="char-large")
    assert dropout(epochs=8, dropout=0.7) == 0.7


@pytest.mark.parametrize("model", ["char-small", "char-large"])
def test_tuned_models_use_only_the_dropout_that_helps(model):
    rates = configure(model=model, recipe="tuned").dropouts
    assert rates.dropout > 0
    assert rates.input_dropout == rates.word_dropout == rates.weight_dropout == 0


def test_bf16_stays_close_to_fp32(runs):
    fp32, bf16 = (runs.train(name, precision=name, lr=0.1) for name in ("fp32", "bf16"))
    assert bf16.test_ppl == pytest.approx(fp32.test_ppl, rel=0.01)


def test_the_rate_halves_from_epoch_3_and_the_best_model_is_kept(runs, monkeypatch):
    script_validation(monkeypatch, [100.0, 100.0, 99.0, 97.9, 99.0, 98.0] * 2)
    assert runs.train("six", epochs=6, bptt=80).valid_ppl == 97.9
    assert [row["lr"] for row in runs.metrics("six")[:-1]] == [1, 1, 1, 0.5, 0.5, 0.25]
    runs.train("four", epochs=4, bptt=80)
    assert runs.outcome("six")[1] == runs.outcome("four")[1]


@pytest.mark.parametrize("spell_rare", [False, True])
def test_the_test_perplexity_is_of_one_stream(runs, spell_rare):
    result = runs.train(spell_rare=spell_rare)
    model, lexicon = load_model(result.folder)
    words = (runs.data / "test.txt").read_text("utf-8").replace("\n", " </s> ").split()
    features = model.input_features(["</s>", *words[:-1]])
    hidden, _ = model.hidden(features, torch.arange(len(words))[:, None], model.start_state(1))
    targets = torch.from_numpy(lexicon.vocabulary.ids(words)).long()
    loss = nn.functional.nll_loss(model.output.log_prob(hidden[:, 0]), targets)
    assert result.test_ppl == pytest.approx(loss.exp().item(), rel=1e-5)
    assert ("x" in lexicon.alphabet.chars) == spell_rare


def test_the_start_state_opens_a_sentence_better_than_zeros(runs):
    model, lexicon = load_model(runs.train(**QUICK).folder)
    features, index = model.input_features(["</s>"]), torch.tensor([[EOS_ID]])
    start, zeros = (
        model.output.log_prob(model.hidden(features, index, state)[0]).flatten().exp()
        for state in (model.start_state(1), model.zero_state(1))
    )
    the = lexicon.vocabulary.index["the"]
    assert start[the] > max(0.9, zeros[the])


def test_max_steps_ends_within_an_epoch(runs):
    runs.train(max_steps=25)
    rows = runs.metrics()
    assert [(row["epoch"], row["step"]) for row in rows[:-1]] == [(1, 20), (2, 25)]
    assert rows[1].keys() >= {"train_ppl", "valid_ppl", "tokens_per_s"}


@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_divergence_stops_the_run_and_keeps_the_best_model(runs, monkeypatch, broken):
    runs.train("one", epochs=1)
    take_step, steps = loop.Step.__call__, itertools.count(1)

    def poisoned(self, batch, lr):
        if next(steps) == 23:
            bias = self.network.output.bias
            if broken == "loss":
                bias.data[0] = math.nan
            else:
                bias.register_hook(lambda grad: grad * math.inf)
        take_step(self, batch, lr)

    monkeypatch.setattr(loop.Step, "__call__", poisoned)
    with pytest.raises(CharCNNError, match=r"diverged by step 23.*lower --lr.*best model"):
        runs.train(save_every=0.0)
    assert runs.outcome("run")[1] == runs.outcome("one")[1]


def test_weight_averaging_lags_by_its_share_and_is_undone():
    model = nn.Linear(1, 1, bias=False)
    average = Average(model, 0.1)
    for step in range(1, 4001):
        model.weight.data.fill_(step)
        average.update(step)
    with average.applied():
        assert model.weight.item() == pytest.approx(4000 / 1.1, rel=0.01)
    assert model.weight.item() == 4000


def test_weight_decay_by_layer(runs):
    model, _ = load_model(runs.train(max_steps=1, mlp_layers=1, encoder="char+word").folder)
    options = configure(optimizer="adamw", weight_decay=0.4, outer_decay_factor=0.25).optimization
    for parameter in model.requires_grad_().parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    AdamW(model, options).step(1.0)
    for name, parameter in model.named_parameters():
        is_outer = any(part in name for part in ("chars", "words", "output"))
        expected = 1.0 if "bias" in name else 0.9 if is_outer else 0.6
        torch.testing.assert_close(parameter, torch.full_like(parameter, expected), msg=name)


def test_each_epoch_is_shuffled_anew(runs, monkeypatch):
    first_batches, take_step = [], loop.Step.__call__

    def spy(self, batch, lr):
        if batch == 0:
            first_batches.append(self.streams[0][1].tobytes())
        take_step(self, batch, lr)

    monkeypatch.setattr(loop.Step, "__call__", spy)
    runs.train("in order")
    runs.train("shuffled", shuffle=True)
    assert first_batches[0] == first_batches[1]
    assert len(set(first_batches)) == 3


def test_usage_clusters_group_words_of_one_role(runs):
    corpus = load_corpus(runs.data, TextOptions())
    cluster = dict(zip(corpus.vocabulary.words, cluster_by_usage(corpus, 4).tolist(), strict=True))
    assert cluster["cat"] == cluster["dog"] == cluster["birds"] != cluster["the"]
    assert cluster["sees"] == cluster["likes"] == cluster["chased"] != cluster["cat"]


def test_fine_tuning(runs):
    base = runs.train("base", **QUICK, softmax="hierarchical")
    for split in ("train", "valid", "test"):
        (runs.data / f"{split}.txt").write_text("the dog likes cat\n" * 99 + "a new word\n")
    shared = {"init_from": base.folder, "lr": 0.1}
    unchanged = runs.train("unchanged", **shared | {"lr": 1e-12}, max_steps=1)
    assert runs.train("tuned", **shared).test_ppl < 0.7 * unchanged.test_ppl
    before, after = (load_model(folder)[0] for folder in (base.folder, unchanged.folder))
    torch.testing.assert_close(dict(before.named_parameters()), dict(after.named_parameters()))
    assert before.lexicon.vocabulary.words == after.lexicon.vocabulary.words
    with pytest.raises(CharCNNError, match="--hidden-size was 12, now 13"):
        runs.train("wider", hidden_size=13, **shared)


@pytest.mark.parametrize(
    "setting",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_modes_do_not_reach_the_run(runs, setting):
    runs.train("plain", softmax="hierarchical")
    with setting():
        runs.train("other", softmax="hierarchical")
    assert runs.outcome("other") == runs.outcome("plain")


def test_the_callers_random_numbers_go_on_where_they_were(runs):
    before = torch.get_rng_state()
    runs.train()
    assert torch.equal(torch.get_rng_state(), before)


def test_options_may_be_paths_and_numpy_numbers(runs):
    plain = runs.options("run", dropout=0.25, recipe="tuned")
    typed = {"data": runs.data, "out": runs.root / "run", "dropout": np.float32(0.25)}
    typed |= {"epochs": np.int64(2), "filters": [np.int64(4)] * 3}
    assert configure(**plain | typed) == configure(**plain)
    assert configure(**plain | {"filters": np.full(3, 4)}) == configure(**plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_callers_default_dtype_is_neither_used_nor_changed(runs, dtype, set_default_dtype):
    runs.train("plain", softmax="hierarchical")
    set_default_dtype(dtype)
    runs.train("other", softmax="hierarchical")
    assert torch.get_default_dtype() == dtype
    assert runs.outcome("other") == runs.outcome("plain")
