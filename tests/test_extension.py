from pathlib import Path

import pytest

from charcnn_ext import extension
from charcnn_ext.cli import main


def test_changed_sources_ask_for_a_rebuild(monkeypatch, capsys):
    monkeypatch.setattr(extension, "_SOURCES", Path(__file__).parents[1] / "csrc")
    monkeypatch.setattr(extension, "source_hash", lambda: "edited")
    with pytest.raises(ImportError, match=r"older than their sources: run `pip install -e \.`"):
        extension.load("baseline")
    with pytest.raises(SystemExit):
        main(["info"])
    assert capsys.readouterr().err.count("\n") == 1


def test_missing_kernels_ask_for_a_build(monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "_MODULES", tmp_path)
    with pytest.raises(ImportError, match=r"not built: run `pip install -e \.`"):
        extension.load("baseline")
