import pytest
import torch

_results = []


@pytest.fixture(autouse=True)
def _record(request, benchmark):
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    if benchmark.extra_info:
        _results.append((request.node.name.removeprefix("test_"), benchmark.extra_info))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("against the best plain PyTorch")
    for name, info in _results:
        terminalreporter.line(f"{name}: {_format(info)}")


def _format(value):
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key} {_format(item)}" for key, item in value.items()) + ")"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
