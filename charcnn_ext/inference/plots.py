"""Figures, drawn with matplotlib's object interface so that no window or global state is used."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from charcnn_ext.errors import CharCNNError, require
from charcnn_ext.models.saved import reading

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from charcnn_ext.inference.spelling import NgramMap

# Okabe and Ito's colours, which stay apart under colour blindness. Later groups are drawn on top.
GROUP_COLOURS = {
    "other": "#bbbbbb",
    "prefix": "#d55e00",
    "suffix": "#0072b2",
    "hyphenated": "#009e73",
}


def _new_axes(title: str, x: str, y: str) -> Any:
    figure = require("matplotlib.figure", "plot").Figure((7, 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plot_ngrams(ngram_map: "NgramMap") -> "Figure":
    axes = _new_axes(
        "Character n-grams after the convolution", "first component", "second component"
    )
    groups = np.array(ngram_map.groups)
    size = float(np.clip(40_000 / len(groups), 1.5, 30))
    for group, colour in GROUP_COLOURS.items():
        x, y = ngram_map.points[groups == group].T
        axes.scatter(
            x, y, size, colour, label=f"{group} ({len(x):,})", alpha=0.6, lw=0, rasterized=True
        )
    axes.figure.legend(
        loc="outside lower center", ncols=4, markerscale=(40 / size) ** 0.5, frameon=False
    )
    return axes.figure


def plot_curves(runs: Sequence[str | Path]) -> "Figure":
    """Validation (solid) and training (dashed) perplexity of each run, by epoch."""
    if not runs:
        raise CharCNNError("name at least one run's folder")
    axes = _new_axes("Validation (solid) and training (dashed)", "epoch", "perplexity")
    lines: list[Any] = []
    for run in runs:
        rows = _epoch_rows(Path(run).expanduser())
        epochs, valid, train = np.array(rows, float).T
        if np.isnan(train).all():  # an n-gram model has no epochs, and is a level to compare with
            lines.append(axes.axhline(valid[0], color=f"C{len(lines)}", linestyle=":"))
        else:
            lines += axes.plot(epochs, valid, ".-", color=f"C{len(lines)}")
            axes.plot(epochs, train, "+--", color=lines[-1].get_color(), linewidth=1)
    ticker = require("matplotlib.ticker", "plot")
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(ticker.LogFormatter())
    axes.yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(2, 1)))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", which="both", alpha=0.25)
    for label in axes.legend(lines, list(map(str, runs)), frameon=False).get_texts():
        label.set_parse_math(False)
    return axes.figure


def _epoch_rows(run: Path) -> list[tuple[float, float, float | None]]:
    path = run / "metrics.jsonl"
    if not path.is_file():
        raise CharCNNError(f"{run} has no metrics.jsonl: expected a run's folder")
    with reading(path):
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        epochs = [(r["epoch"], r["valid_ppl"], r["train_ppl"]) for r in rows if "valid_ppl" in r]
    if not epochs:
        raise CharCNNError(f"{run} has not finished an epoch yet")
    return epochs
