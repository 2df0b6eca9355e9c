"""Using a frozen `char-small` on PTB, in fp32. The weights are random, which costs the same."""

import itertools
import time
from functools import cache, partial

import peers
import pytest
import texts
import torch
import torch.nn.functional as F
from harness import WARM_UP_CALLS, compare
from torch import nn

from charcnn_ext.inference.model import text_lines
from charcnn_ext.inference.neural import NeuralModel
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.text import EOS, IGNORE, Alphabet, TextOptions

TILE_TOKENS = 700
SENTENCES_AT_ONCE = 32


@cache
def network():
    vocabulary = texts.corpus().vocabulary
    lexicon = Lexicon(TextOptions(), vocabulary, Alphabet.from_words(vocabulary.words))
    model = LanguageModel(ModelConfig(softmax="full"), lexicon)
    model.initialize(0.05)
    return model.eval().requires_grad_(False)


def loaded():
    """The model as `load` returns it."""
    lm = NeuralModel(network())
    lm.warm_up()
    return lm


def encode(model, convolution, chars):
    return peers.highway(model.encoder.highway, convolution(model.encoder.chars, chars))


def predict(model, hidden):
    return F.linear(hidden, model.output.weight, model.output.bias).log_softmax(-1)


def target_log_probs(model, hidden, targets):
    return -F.nll_loss(predict(model, hidden), targets, reduction="none")


class Plain:
    """The same model on public operators, encoding every token unless `share` is set."""

    def __init__(self, convolution=peers.conv, compiled=False, share=False):
        model, wrap = network(), partial(torch.compile, dynamic=True, disable=not compiled)
        self.vocabulary = model.lexicon.vocabulary
        self.encode = partial(wrap(encode), model, convolution)
        self.encode = peers.sharing_words(self.encode) if share else self.encode
        self.predict = partial(wrap(predict), model)
        self.target_log_probs = partial(wrap(target_log_probs), model)
        self.lstm = nn.LSTM(model.config.vector_size, model.config.hidden_size, 2).eval()
        self.lstm.load_state_dict(model.context.state_dict())

    def ids(self, words):
        return torch.from_numpy(self.vocabulary.ids(words)).long()

    def hidden(self, ids, state=None):
        vectors = self.encode(texts.spellings()[ids.flatten()])
        return self.lstm(vectors.view(*ids.shape, -1), state)

    @torch.inference_mode()
    def perplexity(self, path):
        words = [word for line in path.read_text().splitlines() for word in (*line.split(), EOS)]
        ids, total, state = self.ids([EOS, *words]), 0, None
        for start in range(0, len(words), TILE_TOKENS):
            tile = ids[start : start + TILE_TOKENS + 1]
            hidden, state = self.hidden(tile[:-1, None], state)
            total += self.target_log_probs(hidden[:, 0], tile[1:]).sum().item()
        return torch.tensor(-total / len(words)).exp()

    @torch.inference_mode()
    def score(self, lines):
        """Sorted by length, so that there is next to no padding."""
        sentences = [self.ids([EOS, *line.split(), EOS]) for line in lines]
        scores = torch.empty(len(lines))
        for batch in torch.tensor(list(map(len, sentences))).argsort().split(SENTENCES_AT_ONCE):
            ids = nn.utils.rnn.pad_sequence([sentences[i] for i in batch], padding_value=IGNORE)
            hidden, _ = self.hidden(ids[:-1].clamp(min=0))
            log_probs = self.target_log_probs(hidden.flatten(0, 1), ids[1:].flatten())
            scores[batch] = log_probs.view(-1, len(batch)).sum(0)
        return scores

    @torch.inference_mode()
    def suggest(self, words, state=None):
        hidden, state = self.hidden(self.ids(words)[:, None], state)
        log_probs = self.predict(hidden[-1])[0]
        log_probs[1] = -torch.inf
        values, best = log_probs.topk(5)
        return [self.vocabulary.words[i] for i in best.tolist()], values.exp(), state


def variants(share=False):
    return {
        "eager": Plain(share=share),
        "eager channels-last": Plain(peers.conv_channels_last, share=share),
        "compiled": Plain(compiled=True, share=share),
    }


def query_variants():
    """For a few words, also each variant on torch's own LSTM."""
    native = {f"{name} without oneDNN's LSTM": plain for name, plain in variants().items()}
    for plain in native.values():
        plain.lstm = peers.without_onednn(plain.lstm)
    return variants() | native


def fastest(call):
    """The variant that does a small job soonest, so that only it has to do the large one."""
    seconds, candidates = {}, variants()
    for _, (name, plain) in itertools.product(range(3), candidates.items()):
        start = time.perf_counter()
        call(plain)
        seconds[name] = min(seconds.get(name, torch.inf), time.perf_counter() - start)
    name = min(seconds, key=seconds.get)
    return name, candidates[name]


def matrix_flops(lines):
    """The products for every token, with each distinct word computed once."""
    config, words = network().config, [word for line in lines for word in (*line.split(), EOS)]
    vector, hidden = config.vector_size, config.hidden_size
    per_token = (12 * hidden + network().output.num_classes) * hidden
    return 2 * (len(set(words)) * (2 * vector + 4 * hidden) * vector + len(words) * per_token)


def whole_job(benchmark, ours, method, small, large, lines):
    """Warms up on `small`. Our side starts each call with an empty cache."""

    def side(call):
        return lambda number: call(small if number < WARM_UP_CALLS else large)

    name, plain = fastest(lambda plain: getattr(plain, method)(small))
    ours_cold = side(lambda job: torch.tensor(ours(NeuralModel(network()), job)))
    sharing = side(getattr(variants(share=True)[name], method))
    plain_sides = {name: side(getattr(plain, method))}
    others, flops = {"sharing words": sharing}, matrix_flops(lines)
    compare(benchmark, ours_cold, plain_sides, others=others, flops=flops, rounds=2)


def test_perplexity_of_ptb_test(benchmark, tmp_path):
    lines = list(text_lines("ptb:test"))
    (tmp_path / "small").write_text("\n".join(lines[:100]))
    (tmp_path / "test").write_text("\n".join(lines))
    paths = tmp_path / "small", tmp_path / "test"
    whole_job(benchmark, NeuralModel.perplexity, "perplexity", *paths, lines)


def test_score_10000_sentences(benchmark):
    def ours(lm, lines):
        return [score.log_prob for score in lm.score(lines)]

    lines = list(text_lines("ptb:train"))[:10_000]
    whole_job(benchmark, ours, "score", lines[:160], lines, lines)


@pytest.mark.parametrize("length", [3, 10])
def test_next_word_after_a_context(benchmark, length):
    contexts = [line.split()[:length] for line in text_lines("ptb:test")]
    contexts, lm = [words for words in contexts if len(words) == length], loaded()

    def ours(number):
        return torch.tensor([p for _, p in lm.suggest(" ".join(contexts[number]))])

    sides = {
        name: lambda number, plain=plain: plain.suggest([EOS, *contexts[number]])[1]
        for name, plain in query_variants().items()
    }
    compare(benchmark, ours, sides, calls=20)


def test_next_word_from_a_kept_state(benchmark):
    words = " ".join(text_lines("ptb:test")).split()
    start = loaded().state()

    def ours(number):
        return torch.tensor([p for _, p in start.after(words[number]).suggest()])

    def side(plain):
        state = plain.suggest([EOS])[2]
        return lambda number: plain.suggest([words[number]], state)[1]

    compare(
        benchmark, ours, {name: side(plain) for name, plain in query_variants().items()}, calls=20
    )
