import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "python" / "examples" / "swap_encoder.py"


def test_swap_example(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--batches", "2"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"logits: (\S+)", printed)[1]) < 1e-5
    assert re.search(r"speed-up: [\d.]+x", printed)
