"""Choosing words from a distribution."""

from dataclasses import dataclass

import numpy as np

from charcnn_ext.errors import CharCNNError, check_range


def check_k(k: int) -> None:
    if k < 1:
        raise CharCNNError(f"k must be at least 1, got {k}")


def best(values: np.ndarray, k: int) -> np.ndarray:
    """Positions of the k largest finite values, largest first; ties go to the earlier one."""
    check_k(k)
    threshold = np.partition(values, -k)[-k] if k < len(values) else -np.inf
    found = np.flatnonzero((values >= threshold) & np.isfinite(values))
    return found[np.argsort(-values[found], kind="stable")[:k]]


@dataclass(frozen=True)
class Sampler:
    """Applies the temperature, then top-k, then top-p."""

    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        check_range(self, "temperature", 0)
        check_range(self, "top_k", 1)
        if not 0 < self.top_p <= 1:
            raise CharCNNError(f"--top-p must be above 0 and at most 1, got {self.top_p}")

    def draw(self, log_probs: np.ndarray, rng: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(log_probs.argmax())
        if self.top_k:
            words = best(log_probs, self.top_k)
        else:
            words = np.argsort(-log_probs) if self.top_p < 1 else np.arange(len(log_probs))
        shifted = log_probs[words].astype(np.float64) - log_probs.max()
        with np.errstate(over="ignore"):  # at a tiny temperature
            mass = np.exp(shifted / self.temperature).cumsum()
        kept = mass[mass.searchsorted(self.top_p * mass[-1])]
        return int(words[mass.searchsorted(rng.random() * kept, side="right")])
