"""Make the runs of a table and print it.

    python python/experiments/run.py ptb

Finished runs are skipped and an interrupted one is resumed. Each writes one JSON file of results.
"""

import argparse
import dataclasses
import json
import math
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tables import TABLES, Run

from charcnn_ext import load
from charcnn_ext.cli.arguments import one_line_errors
from charcnn_ext.errors import CharCNNError
from charcnn_ext.text import ptb_lines, read_lines
from charcnn_ext.training import configure, train

HERE = Path(__file__).parent


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--only", nargs="*", help="make just these runs; none only prints")
    parser.add_argument("--corpora", type=Path, help="a folder with cs/, de/, de-10m/ and so on")
    parser.add_argument("--runs", type=Path, default=Path("runs/experiments"), help="for models")
    parser.add_argument("--results", type=Path, default=HERE / "results", help="for the JSON files")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--smoke", type=Path, help="one step of each run, on this folder's text")
    args = parser.parse_args(argv)
    runs = TABLES[args.table]
    if unknown := set(args.only or ()) - {run.name for run in runs}:
        parser.error(f"{min(unknown)} is not one of {', '.join(run.name for run in runs)}")
    if args.smoke:
        args.runs = args.results = args.runs / "smoke"
    for run in runs:
        if (args.only is None or run.name in args.only) and not result_path(run, args).exists():
            record(run, args)
    print_table(runs, args)


def full_name(name: str, args: argparse.Namespace) -> str:
    """Runs with another seed or a forced precision are kept apart."""
    seed = f"-seed{args.seed}" if args.seed else ""
    return name + seed + (f"-{args.precision}" if args.precision != "auto" else "")


def result_path(run: Run, args: argparse.Namespace) -> Path:
    return args.results / f"{full_name(run.name, args)}.json"


def record(run: Run, args: argparse.Namespace) -> None:
    result = {"name": run.name, "corpus": run.corpus, "published": run.published, "seed": args.seed}
    result |= {"commit": commit(), "torch": torch.__version__, "threads": torch.get_num_threads()}
    result |= mix(run, args) if run.mixes else fit(run, args)
    result["hardware"] = torch.cuda.get_device_name() if result["device"] == "cuda" else cpu_name()
    path = result_path(run, args)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_text(json.dumps(result, indent=1) + "\n")
    path.with_suffix(".partial").replace(path)


def fit(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    folder = args.runs / full_name(run.name, args)
    options = run.options | {"out": str(folder), "resume": True, "data": find_data(run, args)}
    options |= {"seed": args.seed, "precision": args.precision}
    config = configure(**options, max_steps=1 if args.smoke else None)
    result = train(config)
    assert result is not None
    epochs = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()][:-1]
    speeds = sorted(row["tokens_per_s"] for row in epochs)
    figures = dataclasses.asdict(result) | {"tokens_per_s": speeds[len(speeds) // 2]}
    del figures["folder"]
    return figures | {"options": run.options, "valid_curve": [row["valid_ppl"] for row in epochs]}


def mix(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    started, data = time.perf_counter(), find_data(run, args)
    valid, test = (
        f"ptb:{split}" if data == "ptb" else split_file(data, split) for split in ("valid", "test")
    )
    neural, ngram = (load(args.runs / full_name(name, args)) for name in run.mixes)
    mixture = neural.mix(ngram, valid=valid)
    figures = {"valid_ppl": mixture.perplexity(valid), "test_ppl": mixture.perplexity(test)}
    figures |= {"weight": mixture.weight, "device": "cpu", "precision": "fp32"}
    return figures | {"seconds": time.perf_counter() - started}


def find_data(run: Run, args: argparse.Namespace) -> str:
    if args.smoke or (args.corpora and run.corpus != "ptb"):
        source = str(args.smoke or args.corpora / run.corpus)
    elif run.corpus == "ptb":
        source = "ptb"
    else:
        raise CharCNNError(f"{run.name} needs --corpora, a folder that holds {run.corpus}/")
    if run.train_words is None:
        return source
    target = args.runs / f"{run.corpus}-first-{run.train_words}"
    target.mkdir(parents=True, exist_ok=True)
    # Another process may be reading the same cut, so each file is replaced whole.
    with tempfile.TemporaryDirectory(dir=args.runs) as scratch:
        for split in ("train", "valid", "test"):
            lines = ptb_lines(split) if source == "ptb" else read_lines(split_file(source, split))
            path = Path(scratch, f"{split}.txt")
            write_first(lines, run.train_words if split == "train" else math.inf, path)
            path.replace(target / path.name)
    return str(target)


def write_first(lines: Iterable[str], words: float, path: Path) -> None:
    """Write as many whole lines as hold at most `words` words."""
    with path.open("w", encoding="utf-8") as file:
        for line in lines:
            words -= len(line.split())
            if words < 0:
                break
            print(line.rstrip(), file=file)


def split_file(folder: str, split: str) -> Path:
    return min(Path(folder).glob(f"{split}.txt*"), default=Path(folder, f"{split}.txt"))


def commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return None


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return name[1] if name else platform.machine()


def print_table(runs: list[Run], args: argparse.Namespace) -> None:
    print("| Run | Parameters | Validation | Test | Published | Tokens/s | Minutes |")
    print("|---|---|---|---|---|---|---|")
    for run in runs:
        cells = ["", "", "not run", "", ""]
        if (path := result_path(run, args)).exists():
            result = json.loads(path.read_text())
            cells = [
                f"{result['parameters'] / 1e6:.2f}M" if "parameters" in result else "",
                f"{result['valid_ppl']:.1f}",
                f"{result['test_ppl']:.1f}",
                f"{result['tokens_per_s']:,.0f}" if "tokens_per_s" in result else "",
                f"{result['seconds'] / 60:.1f}",
            ]
        print("|", " | ".join([run.name, *cells[:3], str(run.published or ""), *cells[3:]]), "|")


if __name__ == "__main__":
    with one_line_errors():
        main()
