import dataclasses

import pytest
import torch

from charcnn_ext.models.config import Dropouts, ModelConfig
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.morphology import Segmenter
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.models.saved import load_model, save_description, save_weights
from charcnn_ext.text import Alphabet, TextOptions, Vocabulary
from charcnn_ext.training import configure

STEMS = ["walk", "talk", "jump", "look", "open", "paint", "climb", "shout"]
WORDS = ["</s>", "<unk>", *(stem + ending for stem in STEMS for ending in ("", "ed", "ing", "s"))]
SMALL = ModelConfig(char_dim=4, filters=(3, 0, 5), word_dim=6, hidden_size=7, softmax="full")
VARIANTS = [
    {},
    {"highway_layers": 0, "mlp_layers": 1},
    {"conv_layers": 2, "highway_layers": 2},
    {"encoder": "char+word"},
    {"encoder": "word", "softmax": "hierarchical", "num_clusters": 5},
    {"encoder": "morph", "highway_layers": 0},
    {"encoder": "word", "context": "rnn"},
    {"encoder": "word", "context": "window"},
    {"context": "window", "window": 1, "num_layers": 1},
    {"filters": (0,) * 14 + (2,)},  # wider than any word
]


def build(dropouts=None, **changes):
    config = dataclasses.replace(SMALL, **changes)
    alphabet = Alphabet.from_words(WORDS) if config.reads_chars else None
    segmenter = Segmenter.train(WORDS, 0) if config.encoder == "morph" else None
    lexicon = Lexicon(TextOptions(lowercase=True), Vocabulary(WORDS), alphabet, segmenter)
    model = LanguageModel(config, lexicon, dropouts)
    model.initialize(0.5)
    return model


def hidden(model, index, state=None):
    return model.hidden(model.input_features(WORDS), index, state or model.start_state(3))


@pytest.mark.parametrize(
    ("preset", "millions"),
    [("char-small", 5.31), ("char-large", 19.37), ("word-small", 4.65), ("word-large", 19.78)],
)
def test_published_sizes(preset, millions):
    network = configure(model=preset).network
    count = network.count_parameters(10_000, 51 * network.reads_chars, 0)
    assert round(count / 1e6, 2) == millions


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_variant(changes, tmp_path):
    model, index = build(**changes), torch.randint(len(WORDS), (6, 3))
    assert model.lexicon.count_parameters(model.config) == sum(
        p.numel() for p in model.parameters()
    )

    whole, _ = hidden(model, index)
    first, state = hidden(model, index[:2])
    torch.testing.assert_close(torch.cat([first, hidden(model, index[2:], state)[0]]), whole)

    loss, _ = model(model.input_features(WORDS), index, index.roll(1), model.start_state(3))
    log_probs = model.output.log_prob(whole).gather(2, index.roll(1)[..., None])
    torch.testing.assert_close(loss, -log_probs.sum(0).mean())
    loss.backward()
    assert all(p.grad.any() for p in model.parameters())

    model.start.normal_()
    save_description(tmp_path, model.config, model.lexicon)
    save_weights(tmp_path, model)
    loaded, lexicon = load_model(tmp_path)
    assert lexicon.text.lowercase
    assert torch.equal(hidden(loaded, index)[0], hidden(model, index)[0])
    unseen = ["walkinged", "😀", "", "x" * 1000]
    vectors = [m.encoder(m.encoder.features(unseen)) for m in (model, loaded)]
    assert torch.equal(*vectors) and vectors[0].isfinite().all()


def test_the_papers_initial_weights():
    model = build()
    model.initialize(0.05)
    weights = dict(model.named_parameters())
    hidden_bias, gate_bias = weights.pop("encoder.highway.layers.0.bias").chunk(2)
    assert all(
        0 < x.abs().max() <= 0.05001 for x in [hidden_bias, gate_bias + 2, *weights.values()]
    )
    assert not weights["encoder.chars.embedding.weight"][0].any()


def softmax_input(model, index):
    seen = []
    model.output._nll = lambda rows, *_: seen.append(rows)
    model(model.input_features(WORDS), index, torch.zeros_like(index), model.start_state(3))
    return seen[0]


def test_the_papers_dropout_spares_the_word_vectors():
    model, index = build(Dropouts(0.5), num_layers=1), torch.randint(len(WORDS), (30, 3))
    dropped, clean = softmax_input(model, index), softmax_input(model.eval(), index)
    kept = dropped != 0
    assert 0.4 < kept.float().mean() < 0.6
    torch.testing.assert_close(dropped[kept], 2 * clean[kept])


def test_the_activation_penalty_is_in_the_gradient_alone():
    model, index = build(Dropouts(0.0)), torch.randint(len(WORDS), (5, 3))
    arguments = model.input_features(WORDS), index, index.flip(0), model.start_state(3)
    plain = model(*arguments)[0]
    whole = plain + 7 * hidden(model, index)[0].square().mean(2).sum(0).mean()
    model.dropouts = Dropouts(0.0, activation_penalty=7)
    loss, leaves = model(*arguments)[0], list(model.parameters())
    assert loss == plain
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in (loss, whole)))


def test_variational_dropout_keeps_its_mask():
    model = build(Dropouts(0.5, variational=True))
    kept = softmax_input(model, torch.randint(len(WORDS), (5, 3))) != 0
    assert (kept == kept[0]).all() and not kept.all()


@pytest.mark.parametrize("spell_rare", [False, True])
def test_a_rare_input_is_spelt_only_if_the_model_says_so(spell_rare):
    rare, unknown = build(spell_rare=spell_rare).input_features(["stalked", "<unk>"])
    assert torch.equal(rare, unknown) != spell_rare


def test_unseen_words_are_segmented():
    segmenter = Segmenter({"walked": ["walk", "ed"], "talking": ["talk", "ing"]})
    assert list(segmenter.segment("walking")) == ["walk", "ing"]
    assert segmenter.ids(["talked", "<unk>", "☃"]).tolist() == [[3, 1], [0, 0], [0, 0]]
