"""Which cluster of a hierarchical softmax each word belongs to."""

import math
from typing import Any

import torch
from torch import Tensor

from charcnn_ext.ops.checks import check_integers, check_range


def _per_word(values: Any, name: str, num_classes: int) -> Tensor:
    tensor = torch.as_tensor(values, device="cpu")
    if tensor.shape != (num_classes,):
        raise ValueError(f"{name}: expected shape ({num_classes},), received {tuple(tensor.shape)}")
    return tensor


def checked(clusters: Any, num_classes: int, num_clusters: int) -> Tensor:
    """A copy, on the CPU, of a saved assignment, which must use every cluster."""
    assignment = _per_word(clusters, "clusters", num_classes)
    check_integers(assignment, "clusters")
    check_range(assignment, "cluster", num_clusters)
    if (used := len(assignment.unique())) != num_clusters:
        raise ValueError(f"clusters: expected {num_clusters} in use, received {used}")
    return assignment.to(torch.int64, copy=True)


def assign(num_classes: int, num_clusters: int | None, counts: Any, clusters: Any) -> Tensor:
    """Each word's cluster, numbered from 0 with none empty."""
    if clusters is not None:
        if counts is not None:
            raise ValueError("expected counts or clusters, received both")
        given = _per_word(clusters, "clusters", num_classes)
        check_integers(given, "clusters")
        if given.min() < 0:
            raise ValueError(f"clusters: expected at least 0, received {int(given.min())}")
        labels, assignment = given.unique(return_inverse=True)
        if num_clusters not in (None, len(labels)):
            raise ValueError(f"clusters: expected {num_clusters} in use, received {len(labels)}")
        return assignment

    if num_clusters is None:
        num_clusters = math.isqrt(num_classes - 1) + 1
    if not 1 <= num_clusters <= num_classes:
        raise ValueError(f"num_clusters: expected 1 to {num_classes}, received {num_clusters}")
    if counts is None:
        return torch.randperm(num_classes) * num_clusters // num_classes
    frequencies = _per_word(counts, "counts", num_classes).double()
    if not (frequencies.min() >= 0 and frequencies.isfinite().all()):
        received = float(frequencies.min() if frequencies.min() < 0 else frequencies.max())
        raise ValueError(f"counts: expected finite numbers of at least 0, received {received}")
    return _by_frequency(frequencies, num_clusters)


def _by_frequency(frequencies: Tensor, num_clusters: int) -> Tensor:
    """Runs of the words by frequency, each with an equal sum of share of text and share of words.

    By words alone, the first cluster is so probable that SGD oscillates on it. By text alone, the
    last clusters are so large that a batch reads most of the weight.
    """
    frequencies, order = frequencies.sort(descending=True, stable=True)
    masses, ranks = frequencies + (frequencies.mean() or 1), torch.arange(len(order))
    clusters = ((masses.cumsum(0) - masses) / masses.sum() * num_clusters).long()
    clusters = clusters.maximum(ranks * num_clusters // len(order))  # against rounding
    clusters = (clusters - ranks).cummin(0).values + ranks  # a heavy word must not skip a cluster
    return clusters[order.argsort()]
