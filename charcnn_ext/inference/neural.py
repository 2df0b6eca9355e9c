"""A frozen neural model behind the shared interface."""

import math
import pickle
from collections.abc import Callable, Iterable
from functools import cached_property, wraps
from itertools import batched
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference.model import Model, as_strings, checked_text, normalise
from charcnn_ext.inference.sampling import Sampler, best, check_k
from charcnn_ext.inference.word_cache import WordCache
from charcnn_ext.models.context import State
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.nn import FullSoftmax, FusedLSTM, HierarchicalSoftmax
from charcnn_ext.ops import unique_rows
from charcnn_ext.ops.dispatch import uses_kernels, without_autocast
from charcnn_ext.ops.linear import linear
from charcnn_ext.text import EOS, EOS_ID, IGNORE, UNK_ID

TILE_TOKENS = 1024  # in one call to the network: enough to repay packing its weights
MIN_STEPS = 3  # fewer would not repay packing the recurrent weights
MANY_SHARED = 0.9  # rows of the batch for each sentence
MAX_LANES, MIN_LANE_TOKENS = 32, 8192
LEAD_IN_TOKENS = 2048  # after which most LSTMs' states agree to about 1e-5, whatever came before
MAX_STRETCHES = 64  # of a lane, each with a state kept from its start
WORDS_AT_ONCE = 2048
WARM_UP_VALUES = 12_000_000  # all of char-small's 10,000 words, in about 0.1 s

Memory = tuple[Tensor, State]  # the softmax's input, and the context network's state


def check_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:200]
        raise CharCNNError(f"cannot use the device {name!r}: {cause}") from error


def _tiles(tokens: np.ndarray) -> list[slice]:
    """Cuts (steps, batch) into runs of steps, each for one call to the network."""
    steps = TILE_TOKENS // max(1, tokens.shape[1])
    return [slice(top, top + steps) for top in range(0, len(tokens) if tokens.size else 0, steps)]


def _stretches(tokens: np.ndarray) -> list[slice]:
    """Cuts (steps, batch) into at most MAX_STRETCHES runs of whole tiles."""
    tiles = _tiles(tokens)
    runs = batched(tiles, max(1, math.ceil(len(tiles) / MAX_STRETCHES)))
    return [slice(run[0].start, run[-1].stop) for run in runs]


def _lane(state: State, lane: int) -> State:
    return tuple(part[:, lane : lane + 1].contiguous() for part in state)


def _is_close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-4, atol=1e-4)


def frozen[Method: Callable[..., Any]](method: Method) -> Method:
    """Run without gradients and in fp32, whatever the caller's settings: results are cached."""

    @wraps(method)
    def run(self: "NeuralModel", *arguments: Any, **options: Any) -> Any:
        with torch.inference_mode(), without_autocast(self.device.type):
            return method(self, *arguments, **options)

    return cast(Method, run)


class NeuralModel(Model):
    """`network` must be in evaluation mode, and its weights must not change afterwards."""

    def __init__(self, network: LanguageModel) -> None:
        super().__init__(network.lexicon.vocabulary, network.lexicon.text)
        self.network, self.device = network, network.start.device
        self.kind = f"a {network.config.encoder.replace('char', 'character')} model"
        self.has_highway = network.config.highway_layers + network.config.mlp_layers > 0
        self._inputs = WordCache(self._context_inputs)
        self._unit_vectors: dict[bool, Tensor] = {}

    def __getstate__(self) -> bytes:
        """Without the caches, and as bytes: multiprocessing would move tensors to shared memory,
        from under the NumPy views of them.
        """
        return pickle.dumps(self.network)

    def __setstate__(self, state: bytes) -> None:
        type(self).__init__(self, pickle.loads(state))

    def _context_inputs(self, words: list[str]) -> Tensor:
        """All that depends on the word alone: its vector, or for an LSTM the first gates."""
        vectors = self.network.encoder(self.network.input_features(words).to(self.device))
        context = self.network.context
        return context.input_gates(vectors) if isinstance(context, FusedLSTM) else vectors

    @frozen
    def warm_up(self) -> None:
        """Cache the most frequent words, which cost far less in bulk than a query at a time."""
        self._cache(self.vocabulary.words)

    def _cache(self, words: list[str]) -> None:
        """Encode the first of these words ahead of their use."""
        table, _ = self._inputs.look_up([EOS])
        words = words[: WARM_UP_VALUES // table.shape[1]]
        for start in range(0, len(words), WORDS_AT_ONCE):
            self._inputs.look_up(words[start : start + WORDS_AT_ONCE])

    def _advance(self, words: list[str], index: np.ndarray, state: Any) -> tuple[Tensor, State]:
        """Read the tokens `words[index]`, where `index` is (steps, batch)."""
        table, rows = self._inputs.look_up(words)
        tokens = torch.from_numpy(np.array(rows)[index]).to(self.device)
        context = self.network.context
        if isinstance(context, FusedLSTM):
            return context.recur(table, tokens, state)
        return context(table, state, tokens)

    def _advance_ids(
        self, types: list[str], inputs: np.ndarray, state: State
    ) -> tuple[Tensor, State]:
        """`_advance`, looking up only the types that occur."""
        distinct, index = np.unique(inputs.ravel(), return_inverse=True)
        words = [types[i] for i in distinct.tolist()]
        return self._advance(words, index.reshape(inputs.shape), state)

    def _predict(self, hidden: Tensor, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Log-probabilities of vocabulary ids, each after that row of the flattened `hidden`."""
        hidden, output = hidden.flatten(0, 1), self.network.output
        ids = torch.from_numpy(targets).to(self.device)
        if not isinstance(output, FullSoftmax):
            return output.target_log_prob(hidden[rows], ids).cpu().numpy()
        # One target settles a row's normaliser. Any other differs from it by their logits.
        parts: Any = np.unique(rows, return_index=True, return_inverse=True)
        used, first, index = parts
        log_probs = output.target_log_prob(hidden[used], ids[first])[index]
        settling = targets[first][index]
        others: Any = np.flatnonzero(targets != settling)
        own, known = targets[others], settling[others]
        gaps = (hidden[rows[others]] * (output.weight[own] - output.weight[known])).sum(1)
        log_probs[others] += gaps + output.bias[own] - output.bias[known]
        return log_probs.cpu().numpy()

    @frozen
    def stream_log_probs(
        self, types: list[str], ids: np.ndarray, progress: bool = False
    ) -> np.ndarray:
        """A long text is cut into lanes that are read side by side, which is faster.

        The network forgets, so reading the tokens before a lane gives the state at its start.
        Wherever the previous lane ends in another state, the lane is read again from that one,
        until its state meets one that the first reading marked.
        """
        self._cache(types)
        lanes = min(MAX_LANES, max(1, len(ids) // MIN_LANE_TOKENS))
        padding = -len(ids) % lanes
        inputs = np.pad(np.insert(ids, 0, EOS_ID)[:-1], (0, padding))
        targets = np.pad(self.vocabulary.ids(types)[ids], (0, padding), constant_values=IGNORE)
        log_probs = np.empty(len(targets))
        inputs, targets, results = (x.reshape(lanes, -1).T for x in (inputs, targets, log_probs))

        def read(stretch: slice, columns: slice, state: State, bar: tqdm) -> State:
            words, wanted, found = (x[stretch, columns] for x in (inputs, targets, results))
            for rows in _tiles(words):
                hidden, state = self._advance_ids(types, words[rows], state)
                tile = torch.from_numpy(wanted[rows]).to(self.device)
                found[rows] = self.network.output.target_log_prob(hidden, tile).cpu().numpy()
                bar.update(tile.numel())
            return state

        style: dict[str, Any] = {"unit": " tokens", "unit_scale": True, "leave": False}
        with tqdm(total=inputs.size, delay=2, disable=not progress or None, **style) as bar:
            stretches = _stretches(inputs)
            marks = [self._guess_starts(types, inputs[-LEAD_IN_TOKENS:, :-1])]
            for stretch in stretches:
                marks.append(read(stretch, np.s_[:], marks[-1], bar))
            state = _lane(marks[-1], 0)
            for lane in range(1, lanes):
                for stretch, mark in zip(stretches, marks[:-1], strict=True):
                    if all(map(_is_close, state, _lane(mark, lane))):
                        state = _lane(marks[-1], lane)
                        break
                    bar.total += len(inputs[stretch])
                    state = read(stretch, np.s_[lane : lane + 1], state, bar)
        return log_probs[: len(ids)]

    def _guess_starts(self, types: list[str], lead_ins: np.ndarray) -> State:
        """The start state, and beside it the states after each column of `lead_ins`."""
        first, state = (self.network.start_state(size) for size in (1, lead_ins.shape[1]))
        for rows in _tiles(lead_ins):
            _, state = self._advance_ids(types, lead_ins[rows], state)
        return tuple(torch.cat(parts, 1) for parts in zip(first, state, strict=True))

    @frozen
    def sentence_log_probs(
        self, types: list[str], ids: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Sentences advance side by side, a few steps at a time, and drop out as they end.

        Those that agree so far share a row of the batch, as first words and n-best lists often do.
        """
        self._cache(types)
        inputs, targets = np.insert(ids[:-1], 0, EOS_ID), self.vocabulary.ids(types)[ids]
        log_probs, ends = np.empty(len(ids)), lengths.cumsum()
        starts = ends - lengths
        openings = [np.minimum(starts + i, ends - 1) for i in (2, 1, 0)]
        order = np.lexsort([ids[place] for place in openings])
        for first in range(0, len(order), TILE_TOKENS):
            at, end = (x[order[first : first + TILE_TOKENS]] for x in (starts, ends))
            row, state = np.zeros_like(at), self.network.start_state(1)
            while len(at):
                # Paths that part within a tile share none of it, so shared rows take short steps.
                fewest = 1 if len(np.unique(row)) < MANY_SHARED * len(at) else MIN_STEPS
                typical = np.sort(end - at)[len(at) // 2]
                steps = min(typical, max(fewest, TILE_TOKENS // 2 // len(at)))
                places = at[:, None] + np.arange(steps)
                real = places < end[:, None]
                paths = np.column_stack(
                    [row, np.where(real, inputs.take(places, mode="clip"), EOS_ID)]
                )
                distinct, row = (part.numpy() for part in unique_rows(torch.from_numpy(paths)))
                parents = torch.from_numpy(distinct[:, 0]).to(self.device)
                state = tuple(part.index_select(1, parents) for part in state)
                hidden, state = self._advance_ids(types, distinct[:, 1:].T, state)
                rows = row[:, None] + np.arange(steps) * len(distinct)
                log_probs[places[real]] = self._predict(hidden, targets[places[real]], rows[real])
                goes_on = at + steps < end
                at, end, row = at[goes_on] + steps, end[goes_on], row[goes_on]
        return log_probs

    def _outputs(self, words: list[str], memory: Memory | None) -> Iterable[tuple[Tensor, State]]:
        """Read one stream, a tile at a time."""
        state = memory[1] if memory else self.network.start_state(1)
        words = words if memory else [EOS, *words]
        for start in range(0, len(words), TILE_TOKENS):
            tile = words[start : start + TILE_TOKENS]
            hidden, state = self._advance(tile, np.arange(len(tile))[:, None], state)
            yield hidden[:, 0], state

    @frozen
    def read(self, words: list[str], memory: Memory | None = None) -> Memory | None:
        for hidden, state in self._outputs(words, memory):
            memory = hidden[-1], state
        return memory

    @frozen
    def next_log_probs(self, memory: Memory) -> np.ndarray:
        return self.network.output.log_prob(memory[0]).cpu().numpy()

    @frozen
    def best_next(
        self, memory: Memory, k: int, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if not uses_kernels(memory[0]):
            return super().best_next(memory, k, allowed)
        check_k(k)
        labels = self._known_labels if allowed is self.known else self._labels(allowed)
        found = self.network.output.topk_among(memory[0][None], min(k, len(allowed)), labels)
        log_probs, ids = (part.numpy()[0] for part in found)
        finite = np.isfinite(log_probs)
        return ids[finite], log_probs[finite]

    def draw_next(self, memory: Memory, sampler: Sampler, rng: np.random.Generator) -> int:
        if not (k := 1 if sampler.temperature == 0 else sampler.top_k):
            return super().draw_next(memory, sampler, rng)
        ids, log_probs = self.best_next(memory, k, self.known)
        return int(ids[sampler.draw(log_probs, rng)])

    @cached_property
    def _row_words(self) -> np.ndarray:
        """The word of each row of the softmax's weight."""
        output = self.network.output
        if isinstance(output, HierarchicalSoftmax):
            return output.row_words.numpy()
        return np.arange(output.num_classes)

    @cached_property
    def _known_labels(self) -> Tensor:
        return self._labels(self.known)

    def _labels(self, allowed: np.ndarray) -> Tensor:
        return torch.from_numpy(np.where(allowed[self._row_words], self._row_words, -1))

    def hidden_states(self, sentence: str) -> Tensor:
        return torch.cat(self._hidden_tiles(self.text.words(checked_text(sentence))))[1:]

    @frozen
    def _hidden_tiles(self, words: list[str]) -> list[Tensor]:
        return [hidden for hidden, _ in self._outputs(words, None)]

    def embed(self, words: Iterable[str], *, before_highway: bool = False) -> Tensor:
        words = [normalise(word, self.text) for word in as_strings(words)]
        index = {word: i for i, word in enumerate(dict.fromkeys(words))}
        # Indexing outside inference mode gives a tensor that the caller can train on.
        return self._vectors(list(index), before_highway)[[index[word] for word in words]]

    @frozen
    def _vectors(self, words: list[str], before_highway: bool) -> Tensor:
        encoder = self.network.encoder
        encode = encoder.pool if before_highway else encoder
        vectors = self.network.start.new_empty(len(words), self.network.config.vector_size)
        for start in range(0, len(words), WORDS_AT_ONCE):
            tile = slice(start, start + WORDS_AT_ONCE)
            vectors[tile] = encode(encoder.features(words[tile]).to(self.device))
        return vectors

    def has_vector(self, word: str) -> bool:
        return (
            self.network.config.encoder != "word" or normalise(word, self.text) in self.vocabulary
        )

    @frozen
    def neighbors(
        self, word: str, k: int = 5, *, before_highway: bool = False
    ) -> list[tuple[str, float]]:
        if not self.has_vector(word):
            raise self.lacks(f"vector for {word!r}, which is outside its vocabulary")
        unit, words = torch.nn.functional.normalize, self.vocabulary.words
        if before_highway not in self._unit_vectors:
            self._unit_vectors[before_highway] = unit(self._vectors(words, before_highway))
        query = unit(self.embed([word], before_highway=before_highway))
        cosines = linear(query, self._unit_vectors[before_highway])[0].cpu().numpy()
        cosines[[EOS_ID, UNK_ID, *self.vocabulary.ids([normalise(word, self.text)])]] = -np.inf
        return [(words[i], float(cosines[i])) for i in best(cosines, k).tolist()]
