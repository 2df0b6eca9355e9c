import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from charcnn_ext.cli.train import main
from charcnn_ext.text import read_lines
from charcnn_ext.training import design
from charcnn_ext.training.run import stored_options


def refusal(capsys, flags):
    with pytest.raises(SystemExit) as stop:
        main(flags)
    assert stop.value.code == 1
    return capsys.readouterr().err.splitlines()


def test_the_result_goes_to_standard_output(runs, capsys):
    main(runs.flags())
    out, err = capsys.readouterr()
    assert out == f"test perplexity {runs.metrics()[-1]['test_ppl']:.2f} over 100 tokens\n"
    assert "full softmax" in err and "epoch 2, step 40" in err and "\r" not in err
    main(runs.flags("ngram", model="ngram", order=2, smoothing="katz", json=True))
    assert json.loads(capsys.readouterr().out)["test_ppl"] == runs.metrics("ngram")[-1]["test_ppl"]


def test_a_terminal_gets_a_bar(runs, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    runs.train()
    assert "\repoch 1 " in capsys.readouterr().err


def test_auto_softmax_goes_by_the_vocabulary(runs, capsys, monkeypatch):
    monkeypatch.setattr(design, "MAX_WORDS_FOR_FULL_SOFTMAX", 9)
    runs.train(max_steps=1)
    assert "hierarchical softmax of 4 clusters" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr fast", "--lr"),
        ("--lr nan", "--lr must be"),
        ("--dropout 1", "--dropout must be at least 0 and below 1, got 1"),
        ("--epochs 0", "--epochs must be"),
        ("--epochs", "--epochs"),
        ("--max-steps 1.5", "--max-steps"),
        ("--model huge", "char-small"),
        ("--filters 0", "--filters"),
        ("--order 0", "order"),
        ("--order 3", "--model ngram"),
        ("--epoch-count 3", "--epoch-count"),
        ("--resume", "--out"),
        ("--data absent.txt", "absent.txt"),
        ("--init-from absent", "absent"),
    ],
)
def test_a_bad_flag_is_one_line(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    (line,) = refusal(capsys, flags.split())
    assert line.startswith("error: ") and cause in line and "│" not in line
    assert not list(tmp_path.glob("runs/*"))


def test_a_model_too_large_is_refused_with_its_size(runs, capsys):
    line = refusal(capsys, runs.flags(hidden_size=10**6))[-1]
    assert "a model of 12,000,0" in line and "GB" in line
    assert not (runs.root / "run").exists()


def test_a_missing_extra_gives_its_install_command(runs, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "morfessor", None)
    assert 'pip install -e ".[morph]"' in refusal(capsys, runs.flags(model="morph-small"))[-1]


@pytest.mark.parametrize("model", ["char-small", "morph-small", "ngram"])
@pytest.mark.parametrize(
    "text",
    ["a a\na\na\n", f"a {'long' * 15_000}\n" * 4, "a b c " * 200],
    ids=["tiny", "word", "line"],
)
def test_odd_corpora_train(runs, model, text):
    (runs.root / "odd.txt").write_text(text)
    options = {"data": str(runs.root / "odd.txt"), "batch_size": 20, "softmax": "hierarchical"}
    runs.train(model=model, lr=0.1, **options)
    *epochs, test = runs.metrics()
    assert 1 <= test["test_ppl"] < math.inf
    assert model == "ngram" or epochs[1]["train_ppl"] < epochs[0]["train_ppl"]


def test_tensorboard(runs):
    runs.train(tensorboard=True)
    events = EventAccumulator(str(runs.root / "run/tensorboard")).Reload().Scalars("valid_ppl")
    rows = runs.metrics()[:-1]
    assert [(e.step, e.value) for e in events] == [
        (row["step"], pytest.approx(row["valid_ppl"])) for row in rows
    ]


def test_nothing_slow_is_imported_without_need(runs):
    script = f"""
import sys
from charcnn_ext.cli.train import main
main({runs.flags("ngram", model="ngram")})
assert "torch" not in sys.modules
main({runs.flags(softmax="hierarchical")})
assert not {{"torch._dynamo", "sympy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_mlp_gets_the_head_start_unless_refused(runs):
    flags = {"plain": [], "mlp": ["--mlp-layers", "1"]}
    flags["refused"] = [*flags["mlp"], "--no-head-start"]
    for name, extra in flags.items():
        main([*runs.flags(name, max_steps=1), *extra])
        assert stored_options(runs.root / name).optimization.head_start == (name == "mlp")


def test_experiments(runs, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "python/experiments")
    import run as experiments

    from charcnn_ext.training import configure

    for table in experiments.TABLES.values():
        assert all(configure(**run.options).flat().items() >= run.options.items() for run in table)

    flags = ["baselines", "--smoke", str(runs.data), "--runs", str(runs.root)]
    experiments.main([*flags, "--only", "ptb-ngram"])
    assert capsys.readouterr().out.count("not run") == 3
    experiments.main(flags)
    out, err = capsys.readouterr()
    assert "not run" not in out and "n-grams" not in err
    rnn, ngram, mixed = (
        json.loads((runs.root / f"smoke/ptb-{name}.json").read_text())
        for name in ("rnn", "ngram", "rnn-mixed")
    )
    assert rnn.keys() >= {"seed", "commit", "precision", "hardware", "seconds"}
    assert mixed["valid_ppl"] <= 1.001 * min(rnn["valid_ppl"], ngram["valid_ppl"])


def test_a_corpus_cut_stays_whole_while_another_process_makes_it_again(runs, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "python/experiments")
    import run as experiments

    run = experiments.Run("cut", corpus=runs.data.name, train_words=22)
    args = argparse.Namespace(smoke=None, corpora=runs.root, runs=runs.root / "runs")
    cut = Path(experiments.find_data(run, args))
    whole = {path.name: path.read_bytes() for path in runs.data.iterdir()}
    whole["train.txt"] = b"".join(whole["train.txt"].splitlines(keepends=True)[:5])
    seen = []

    def look_and_read(path):
        seen.append({path.name: path.read_bytes() for path in cut.iterdir()})
        return read_lines(path)

    monkeypatch.setattr(experiments, "read_lines", look_and_read)
    experiments.find_data(run, args)
    assert seen == [whole] * 3
    assert list(args.runs.iterdir()) == [cut]


def test_the_neighbour_table(runs, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "python/experiments")
    import analysis

    monkeypatch.setattr(analysis, "WORDS", ["cat", "cats"])
    chars, words = (
        runs.train(m, model=m, max_steps=1, min_count=1).folder
        for m in ("char-small", "word-small")
    )
    analysis.main(["--char-model", chars, "--word-model", words, "--results", str(runs.root)])
    table = json.loads((runs.root / "neighbors.json").read_text())
    assert [list(map(len, row.values())) for row in table.values()] == [[4, 4, 4], [0, 4, 4]]
    assert "| cats |  | " in capsys.readouterr().out
    assert (runs.root / "ngrams.png").read_bytes().startswith(b"\x89PNG")
