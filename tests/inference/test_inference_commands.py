import io
import json
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import charcnn_ext
from charcnn_ext.cli import COMMANDS, main
from charcnn_ext.cli.common import output

ROOT = Path(__file__).parents[2]
load = partial(charcnn_ext.load, warm_up=False)  # as the commands do, for the same rounding


@pytest.fixture
def charcnn(run, data, capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder, where @kind is a model and @@split a text."""
    monkeypatch.chdir(tmp_path)

    def expand(word):
        if word.startswith("@@"):
            return str(data / f"{word[2:]}.txt")
        return str(run(word[1:])) if word.startswith("@") else word

    def call(line, stdin=b"", fails=False):
        arguments = list(map(expand, shlex.split(line)))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        if not fails:
            main(arguments)
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        out, error = capsys.readouterr()
        assert (stop.value.code, out, error.count("\n")) == (1, "", 1)
        return error

    return call


def test_evaluate(charcnn, run, data):
    expected = load(run("char")).evaluate(data / "test.txt")
    found = json.loads(charcnn("evaluate @char @@test --json --by-frequency"))
    assert (found["perplexity"], found["tokens"]) == (expected.perplexity, expected.tokens)
    assert found["unknown_rate"] == 2 / expected.tokens
    assert found["by_frequency"]["unknown"]["tokens"] == 2
    assert f"{expected.perplexity:.2f}" in charcnn("evaluate @char @@test --by-frequency")


def test_evaluate_a_mixture(charcnn, run, data):
    mixture = load(run("rnn")).mix(load(run("ngram")), valid=data / "valid.txt")
    found = json.loads(charcnn("evaluate @rnn @@test --mix @ngram --mix-valid @@valid --json"))
    assert found["perplexity"] == mixture.perplexity(data / "test.txt")


def test_score_keeps_one_row_for_each_line(charcnn, run):
    lines = ["the cat", "", " ", 'a\u2028b\x0c"c"\x85[red]d', "no line end"]
    text, expected = "\r\n".join(lines).encode("utf-8-sig"), load(run("char")).score(lines)
    rows = [row.split("\t") for row in charcnn("score @char --per-token", text).splitlines()]
    assert [row[:3] for row in rows] == [
        [f"{score.log_prob:.4f}", str(score.tokens), str(score.unknown)] for score in expected
    ]
    assert [row[3].split()[::2] for row in rows] == [score.words for score in expected]
    objects = map(json.loads, charcnn("score @char --json --per-token", text).splitlines())
    assert [row["token_log_probs"] for row in objects] == [s.token_log_probs for s in expected]
    assert charcnn("score @char") == ""


def test_score_answers_each_line_at_once_and_an_ngram_model_needs_no_torch(run):
    code = "import sys, charcnn_ext.cli as cli; cli.main(); assert 'torch' not in sys.modules"
    command, lm = [sys.executable, "-c", code, "score", run("ngram")], load(run("ngram"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        for line in ("a café", "the cat sat"):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline().startswith(f"{lm.score(line)[0].log_prob:.4f}\t")
    assert process.returncode == 0


def test_suggest_and_generate(charcnn, run):
    lm = load(run("char"))
    found = json.loads(charcnn("suggest @char the cat --prefix c -k 2 --json"))
    assert [tuple(row.values()) for row in found] == lm.suggest("the cat", 2, prefix="c")
    assert charcnn("suggest @char").split()[::2] == [word for word, _ in lm.suggest("")]
    expected = lm.generate("a café", sentences=3, top_p=0.9, seed=4) + "\n"
    assert charcnn("generate @char 'a café' --sentences 3 --top-p 0.9 --seed 4") == expected


def read_word2vec(text):
    header, *rows = (line.split(" ") for line in text.splitlines())
    vectors = np.array([row[1:] for row in rows], float)
    assert vectors.shape == tuple(map(int, header))
    return [row[0] for row in rows], vectors


def test_embed(charcnn, run):
    lm = load(run("char"))
    words, vectors = read_word2vec(charcnn("embed @char 100% 🙂 --file -", b"cat 100% cat"))
    assert words == ["100%", "🙂", "cat"]
    np.testing.assert_allclose(vectors, lm.embed(words), rtol=1e-5)
    charcnn("embed @char --before-highway --out all.vec")
    words, vectors = read_word2vec(Path("all.vec").read_text(encoding="utf-8"))
    np.testing.assert_allclose(vectors, lm.embed(lm.vocabulary.words, before_highway=True), 1e-5)
    words, vectors = read_word2vec(charcnn("embed @char 'the cat the' --states"))
    np.testing.assert_allclose(vectors, lm.hidden_states("the cat the"), rtol=1e-5)


def test_neighbors_stand_side_by_side(charcnn, run):
    lm = load(run("char"))
    header, first, *_ = charcnn("neighbors @char looook").splitlines()
    assert "before highway" in header and "after highway" in header
    best = [lm.neighbors("looook", before_highway=before)[0][0] for before in (True, False)]
    assert first.split()[1::2] == best
    found = json.loads(charcnn("neighbors @word cat --json"))
    assert list(map(tuple, found["neighbors"])) == load(run("word")).neighbors("cat")


def test_plot(charcnn):
    assert len(charcnn("plot filters @char").splitlines()) == 12
    pytest.importorskip("matplotlib")
    charcnn("plot ngrams @char")
    charcnn("plot curves @char @word --out both.svg")
    assert Path("ngrams.png").read_bytes().startswith(b"\x89PNG")
    assert b"<svg" in Path("both.svg").read_bytes()


def test_an_exported_model_scores_the_same(charcnn):
    charcnn("export @ngram --out model.arpa.gz")
    assert charcnn("score model.arpa.gz @@test") == charcnn("score @ngram @@test")
    assert charcnn("export model.arpa.gz") == charcnn("export @ngram")
    assert "counts" in charcnn("evaluate model.arpa.gz @@test --by-frequency", fails=True)


def test_info(charcnn):
    assert json.loads(charcnn("info --json"))["cpu_in_use"] in charcnn("info")


@pytest.mark.parametrize("command", [*sorted(COMMANDS.keys() - {"plot"}), "plot curves"])
def test_help(charcnn, capsys, command):
    assert command.split()[0] in charcnn("--help")
    with pytest.raises(SystemExit, match="0"):
        charcnn(f"{command} --help")
    assert f"charcnn {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("neighbors @ngram cat", "an n-gram model has no word vectors"),
        ("neighbors @word cat zebra", "'zebra', which is outside its vocabulary"),
        ("neighbors @char", "at least one word"),
        ("embed @ngram --out vectors", "no word vectors"),
        ("embed @ngram cat --states", "no hidden states"),
        ("embed @char cat --out nowhere/vectors", "cannot write"),
        ("plot ngrams @word", "a word model has no character convolution"),
        ("plot curves .", "no metrics.jsonl"),
        ("plot @char", "plot ngrams MODEL"),
        ("export @char --out model.arpa", "only an n-gram model"),
        ("score nowhere", "does not exist"),
        ("score .", "holds no model"),
        ("score @@test", "not a model"),
        ("score @char nowhere", "cannot read nowhere"),
        ("score @char --device tpu", "cannot use the device"),
        ("score @char --mix @ngram", "--mix-valid"),
        ("score @char --mix @ngram --mix-weight 2", "from 0 to 1"),
        ("evaluate @char -", "no words"),
        ("evaluate @char", "FILE"),
        ("suggest @char -k 0", "at least 1"),
        ("suggest @char -k five", "five"),
        ("scoer", "not a command"),
    ],
)
def test_a_request_that_cannot_be_served_gets_one_line(charcnn, line, cause):
    assert cause in charcnn(line, fails=True)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("kind", ["char", "ngram"])
@pytest.mark.parametrize("name", ["config.json", "vocabulary.json", "model.safetensors"])
def test_a_truncated_model_gets_one_line(charcnn, run, kind, name):
    file = shutil.copytree(run(kind), Path("copy")) / name
    file.write_bytes(file.read_bytes()[:-20])
    assert f"{name} is damaged" in charcnn("suggest copy", fails=True)


def test_a_newer_format_gets_one_line(charcnn, run):
    file = shutil.copytree(run("char"), Path("copy")) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert "upgrade" in charcnn("suggest copy", fails=True)


def test_the_rescoring_example_overrules_the_recogniser(charcnn, capsys, monkeypatch):
    charcnn("train --model ngram --order 2 --out ptb")
    monkeypatch.setattr(sys, "argv", ["rescore_nbest.py", "ptb"])
    runpy.run_path(ROOT / "python" / "examples" / "rescore_nbest.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "first\tthe stock market closed lower",
        "second\tinterest rates rose last week",
        "third\tthe company said it will sell the unit",
    ]
    assert "82430" in charcnn("evaluate ptb ptb:test")


def test_two_writers_of_one_file_leave_the_last_ones_whole(tmp_path):
    path = tmp_path / "vectors"
    with output(str(path)) as slow:
        slow.write(b"slow")
        with output(str(path)) as quick:
            quick.write(b"the quick one")
    assert path.read_bytes() == b"slow"
    assert list(tmp_path.iterdir()) == [path]
