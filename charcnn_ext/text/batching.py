"""A text as parallel streams, cut into batches of one shape."""

from collections.abc import Sequence

import numpy as np

from charcnn_ext.text.vocabulary import EOS_ID, UNK_ID

IGNORE = -100
LINES_IN_A_PASSAGE = 20  # shuffling keeps these together, so that the topic still carries over


class Streams:
    """Cuts `ids` into `batch_size` consecutive streams, and those into batches of `steps` tokens.

    Every token is a target exactly once, the first predicted from end-of-sentence; places past a
    stream's end have the target `IGNORE`. Ids of `num_classes` or more become `UNK_ID`, but with
    `spell_rare` only in the targets. With `parts` processes, each takes its `part` of the streams.
    """

    def __init__(
        self,
        ids: np.ndarray,
        num_classes: int,
        batch_size: int,
        steps: int,
        spell_rare: bool = False,
        part: int = 0,
        parts: int = 1,
    ) -> None:
        self.ids, self.num_classes, self.spell_rare = ids, num_classes, spell_rare
        length = -(-len(ids) // batch_size)
        self.steps = min(steps, length)
        self.num_batches = -(-length // self.steps)
        edges = np.minimum(np.arange(batch_size + 1) * length, len(ids))
        self._sizes = np.diff(edges)
        self.width = batch_size // parts
        own = slice(part * self.width, (part + 1) * self.width)
        self._ends = edges[1:][own]
        self._places = edges[:-1][own] + np.arange(-1, self.steps)[:, None]
        # Where each passage begins in the order being read, and how far from there it is in `ids`.
        self._starts = self._shifts = np.zeros(1, dtype=np.int64)

    def shuffle(self, seed: Sequence[int]) -> None:
        """Read the text's passages in a random order, which depends on the seed alone."""
        generator = np.random.default_rng(seed)
        line_starts = np.flatnonzero(self.ids[:-1] == EOS_ID) + 1
        first = generator.integers(LINES_IN_A_PASSAGE)
        edges = np.r_[0, line_starts[first::LINES_IN_A_PASSAGE], len(self.ids)]
        order = generator.permutation(len(edges) - 1)
        sizes = np.diff(edges)[order]
        self._starts = sizes.cumsum() - sizes
        self._shifts = edges[order] - self._starts

    def __len__(self) -> int:
        return self.num_batches

    def __getitem__(self, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, each (steps, width) int64."""
        if not 0 <= batch < self.num_batches:
            raise IndexError(batch)
        inputs, targets = self.take(np.array([batch]))
        return inputs[0], targets[0]

    def take(self, batches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Several batches at once: (batches, steps, width) each."""
        places = self._places + batches[:, None, None] * self.steps
        shifts = self._shifts[self._starts.searchsorted(places, side="right") - 1]
        window = self.ids.take(places + shifts, mode="clip").astype(np.int64)
        window[places < 0] = EOS_ID
        known = np.where(window < self.num_classes, window, UNK_ID)
        targets = np.where(places[:, 1:] < self._ends, known[:, 1:], IGNORE)
        return (window if self.spell_rare else known)[:, :-1], targets

    def tokens_before(self, batch: int) -> int:
        """The number of targets in the batches before this one, over all parts."""
        return int(np.minimum(self._sizes, batch * self.steps).sum())
