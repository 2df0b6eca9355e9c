"""Times our code beside its plain-PyTorch peers, alternating them in one process."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# A side takes the number of the call, so that it can change its batch, and returns its result.
Side = Callable[[int], object]

WARM_UP_CALLS = 3


def compare(
    benchmark,
    ours: Side,
    peers: dict[str, Side],
    *,
    others: dict[str, Side] | None = None,
    flops: float = 0,
    bf16: bool = False,
    rounds: int = 15,
    calls: int = 1,
    tolerance: float | None = 1e-4,
) -> None:
    """Record the ratio of medians against the fastest of `peers`, and against each of `others`.

    A round gives each side `calls` calls in turn. Before that, each peer's first result (a tensor,
    or several) must match ours to `tolerance`, relative to its norm; None is for peers that compute
    another function. `flops`, the matrix work of one call, gives the share of the floor.
    """
    rivals = peers | (others or {})
    expected = _tensors(ours(0))
    for name, side in rivals.items():
        result = _tensors(side(0))
        if tolerance is not None and name in peers:
            for mine, theirs in zip(expected, result, strict=True):
                assert (mine - theirs).norm() <= tolerance * theirs.norm(), f"{name} disagrees"
    for side in (ours, *rivals.values()):
        _run(side, range(1, WARM_UP_CALLS))

    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    rates = []
    starts = iter(range(WARM_UP_CALLS, sys.maxsize, calls))

    def run_rivals():
        start = next(starts)
        numbers = range(start, start + calls)
        if flops:
            rates.append(matrix_rate(bf16))
        for name, side in rivals.items():
            seconds[name].append(_run(side, numbers) / calls)
        return (ours, numbers), {}

    benchmark.pedantic(_run, setup=run_rivals, rounds=rounds)
    own = benchmark.stats.stats.median / calls
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    best = min(peers, key=medians.__getitem__)
    benchmark.extra_info.update(
        ours_ms=own * 1e3,
        peer=best,
        peer_ms=medians[best] * 1e3,
        ratio=medians[best] / own,
        ratios={name: median / own for name, median in medians.items() if name != best},
        threads=torch.get_num_threads(),
    )
    if flops:
        benchmark.extra_info.update(floor_share=flops / max(rates) / own, gflops=max(rates) / 1e9)


def matrix_rate(bf16: bool = False) -> float:
    """The best FLOP/s of our product and torch's, on matrices that stay in cache."""
    from charcnn_ext.ops.linear import linear

    x, weight = _rate_matrices(torch.get_num_threads())
    low, low_weight = (x.bfloat16(), weight.bfloat16()) if bf16 else (x, weight)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        ours = min(_run(lambda _: linear(x, weight), [0]) for _ in range(8))
    theirs = min(_run(lambda _: low @ low_weight.T, [0]) for _ in range(2))
    return 2 * x.numel() * len(weight) / min(ours, theirs)


def backward(output: Tensor, grad: Tensor | None, inputs: Iterable[Tensor]) -> list[Tensor]:
    """The backward pass as a training loop makes it. Returns the output and the gradients."""
    inputs = list(inputs)
    for tensor in inputs:
        tensor.grad = None
    output.backward(grad)
    return [output, *(tensor.grad for tensor in inputs)]


def peak_bytes(module: str, builder: str, *arguments: object) -> int:
    """The memory that one call needs beyond what exists before it and what it leaves behind.

    `module.builder(*arguments)` makes the side, in a fresh process whose malloc returns freed
    memory at once. The side must return, and not keep, its output and its gradients. Linux only.
    """
    code = f"import harness, {module}; harness._print_peak({module}.{builder}(*{arguments!r}))"
    command = ["env", "MALLOC_MMAP_THRESHOLD_=16384", sys.executable, "-c", code]
    return int(subprocess.check_output(command, cwd=Path(__file__).parent))


def _print_peak(side: Side) -> None:
    def resident(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    _run(side, range(WARM_UP_CALLS))
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    result = side(WARM_UP_CALLS)
    print(max(0, resident("VmHWM") - resident("VmRSS")))
    del result


@cache
def _rate_matrices(threads: int) -> tuple[Tensor, Tensor]:
    return torch.randn(1536, 384), torch.randn(320 * threads, 384)


def _run(side: Side, numbers: Iterable[int]) -> float:
    start = time.perf_counter()
    for number in numbers:
        side(number)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _tensors(result: object) -> list[Tensor]:
    items = result if isinstance(result, list | tuple) else [result]
    tensors = [torch.as_tensor(item) for item in items if item is not None]
    return [tensor.detach().to_dense().to("cpu", torch.float32, copy=True) for tensor in tensors]
