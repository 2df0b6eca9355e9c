"""Draws docs/performance.png from the files that --benchmark-json wrote.

python bench/chart.py results.json [more.json ...]
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

CASES = {
    "test_conv[elmo-700]": "Convolution, ELMo",
    "test_conv[large-700]": "Convolution, char-large",
    "test_conv[small-700]": "Convolution, char-small",
    "test_elmo[700-training]": "ELMo's encoder, training",
    "test_large_encoder[700]": "char-large's encoder",
    "test_hierarchical_softmax[counts-100-35]": "Hierarchical softmax",
    "test_highway[700-1100]": "Highway",
    "test_hierarchical_step[fp32]": "Step, 110,880 words, fp32",
    "test_step[char-small-fp32]": "Step, char-small, fp32",
    "test_step[char-small-bf16]": "Step, char-small, bf16",
    "test_step[char-large-fp32]": "Step, char-large, fp32",
    "test_step[char-large-bf16]": "Step, char-large, bf16",
    "test_score_10000_sentences": "Scoring sentences",
    "test_next_word_after_a_context[10]": "Next word",
    "test_highway[10-64]": "Highway, 10 x 64",
}


def main(paths):
    runs = [run for path in paths for run in json.loads(Path(path).read_text())["benchmarks"]]
    ratios = {run["name"]: run["extra_info"].get("ratio") for run in runs}
    shown = {label: ratios[name] for name, label in CASES.items() if name in ratios}
    figure, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
    bars = axes.barh(list(shown), [ratio - 1 for ratio in shown.values()], left=1)
    for bar, ratio in zip(bars, shown.values(), strict=True):
        label = f" {ratio:.{0 if ratio >= 10 else 1}f}x"
        axes.text(max(ratio, 1), bar.get_center()[1], label, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.7, 300), xlabel="Speed relative to the best plain PyTorch")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    figure.savefig(Path(__file__).parents[1] / "docs" / "performance.png", dpi=110)


if __name__ == "__main__":
    main(sys.argv[1:])
