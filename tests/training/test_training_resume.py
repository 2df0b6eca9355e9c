import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from charcnn_ext.cli.train import main
from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.saved import load_model
from charcnn_ext.training import configure, loop, train
from charcnn_ext.training.run import claim_folder


class Crash(BaseException):
    pass


def fail_at(monkeypatch, owner, name, call, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*args):
        if next(calls) == call:
            action()
        return original(*args)

    monkeypatch.setattr(owner, name, patched)


def throw(error):
    raise error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "tuned", "input_dropout": 0.1, "word_dropout": 0.1, "weight_dropout": 0.1},
        {"model": "morph-small", "softmax": "hierarchical"},
    ],
    ids=str,
)
def test_a_signal_saves_first(runs, monkeypatch, capsys, number, options):
    runs.train("whole", **options)
    step = 7 if number == signal.SIGINT else 20  # within the first epoch, and at its last step
    fail_at(monkeypatch, loop.Step, "__call__", step, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        main(runs.flags(**options))
    assert stop.value.code == 128 + number
    assert f"saved at step {step}" in capsys.readouterr().err
    assert load_model(runs.root / "run")[0].start.any()
    main(["--resume", "--out", str(runs.root / "run")])
    assert runs.outcome("run") == runs.outcome("whole")


def test_a_run_that_release_0_1_stopped_ends_as_it_would_have(runs):
    folder = Path(__file__).parents[1] / "models/format1/stopped-run"
    out = str(shutil.copytree(folder, runs.root / "run"))
    result = train(configure(out=out, resume=True, data=str(runs.data)))
    assert (result.valid_ppl, result.test_ppl) == pytest.approx((5.60756, 5.57424), rel=1e-4)


def test_a_crash_before_any_rename_loses_nothing(runs, monkeypatch):
    options = {"bptt": 80, "save_every": 0.0}
    runs.train("whole", **options)
    for rename in itertools.count(1):
        with monkeypatch.context() as patch:
            fail_at(patch, Path, "replace", rename, lambda: throw(Crash()))
            try:
                runs.train(f"run{rename}", **options)
                break
            except Crash:
                pass
        runs.train(f"run{rename}", resume=True, **options)
        assert runs.outcome(f"run{rename}") == runs.outcome("whole")
    assert rename > 15


def test_kill_9(runs):
    command = [sys.executable, "-m", "charcnn_ext.train", *runs.flags(epochs=999, save_every=0)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (runs.root / "run/resume.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    epochs = len(runs.metrics()) + 2
    runs.train(resume=True, epochs=epochs)
    runs.train("whole", epochs=epochs)
    assert runs.outcome("run") == runs.outcome("whole")


@pytest.mark.parametrize("first", [{"epochs": 1}, {"max_steps": 27}, {"epochs": 3}], ids=str)
def test_a_finished_run_can_go_on(runs, first):
    runs.train("whole", epochs=3)
    runs.train(**first)
    train(configure(out=str(runs.root / "run"), resume=True, epochs=3))
    assert runs.outcome("run") == runs.outcome("whole")


def test_a_full_disk_leaves_the_last_save(runs, monkeypatch):
    runs.train(epochs=1)
    files = {path: path.read_bytes() for path in (runs.root / "run").glob("*.safetensors*")}
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fail_at(monkeypatch, os, "fsync", 5, lambda: throw(full))
    with pytest.raises(CharCNNError, match=r"cannot write .*safetensors: No space left"):
        runs.train(resume=True)
    assert files == {path: path.read_bytes() for path in (runs.root / "run").glob("*.safetensors*")}


def test_a_run_is_never_overwritten(runs):
    runs.train(epochs=1)
    before = runs.outcome("run")
    refusals = {
        "already holds a run": {},
        "--hidden-size was 12, now 13": {"resume": True, "hidden_size": 13},
        "--model was char-small, now ngram": {"resume": True, "model": "ngram"},
        "other data: the train text was 625 tokens": {"resume": True, "data": runs.other_data()},
    }
    for message, options in refusals.items():
        with pytest.raises(CharCNNError, match=message):
            runs.train(**options)
    with (
        claim_folder(configure(**runs.options("run", resume=True))),
        pytest.raises(CharCNNError, match="another process"),
    ):
        runs.train(resume=True)
    (runs.root / "run/training.json").unlink()
    with pytest.raises(CharCNNError, match="cannot resume"):
        runs.train(resume=True)
    assert runs.outcome("run") == before


def test_the_default_folder_is_new_each_time(runs, monkeypatch):
    monkeypatch.chdir(runs.root)
    assert len({runs.train(out=None, model="ngram").folder for _ in range(3)}) == 3


def test_moved_data_still_resumes(runs):
    runs.train(epochs=1)
    runs.train(resume=True, data=str(runs.data.rename(runs.root / "moved")))
    assert len(runs.metrics()) == 3


def test_a_truncated_checkpoint_is_reported(runs):
    runs.train(epochs=1)
    os.truncate(runs.root / "run/resume.safetensors", 3000)
    with pytest.raises(CharCNNError, match=r"resume\.safetensors is damaged"):
        runs.train(resume=True)
