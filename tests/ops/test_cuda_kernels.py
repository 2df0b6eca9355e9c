"""What only the CUDA kernels need checked, under the host shim and on a GPU."""

import contextlib
import subprocess
import sys

import contract
import pytest
import shim
import test_char_conv as conv
import test_cluster_softmax as softmax
import test_cuda_mixed_precision as mixed
import test_highway as highway
import torch
from contract import assert_matches_reference, results

from charcnn_ext import FusedCharCNN, FusedHighway, HierarchicalSoftmax
from charcnn_ext.ops import reference_backend
from charcnn_ext.ops.char_conv import ConvOptions, char_conv, char_conv_reference
from charcnn_ext.ops.cluster_softmax import Clusters, cluster_softmax

# Each needs several blocks, and several rounds of each loop that holds a barrier.
CASES = {
    "conv": lambda: conv.case(conv.words(150, 40, 300), 300, 3, [(1, 5), (3, 140)]),
    "conv with copies": lambda: conv.case(conv.words(2100, 4, 6), 6, 3, [(1, 3), (5, 6)]),
    "highway": lambda: highway.case(9, 300),
    "softmax": lambda: softmax.case(300, 128, [2] * 130 + [140, 0, 9]),
}
each_case = pytest.mark.parametrize("make", CASES.values(), ids=CASES)
on_shim = pytest.mark.parametrize("cuda_path", ["shim"], indirect=True)
on_gpu = pytest.mark.parametrize(
    "cuda_path", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@contextlib.contextmanager
def deterministic():
    """This also fills new tensors with NaN, which shows any result that is left unwritten."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@each_case
def test_many_blocks(cuda_path, make):
    assert_matches_reference(*make())


@each_case
def test_deterministic_mode_repeats_the_bits(cuda_path, make):
    function, inputs = make()
    usual = results(function, inputs, torch.float32)
    with deterministic():
        first, second = (results(function, inputs, torch.float32) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all((a - b).norm() <= 1e-6 * b.norm() for a, b in zip(first, usual, strict=True))


@on_shim
def test_shim_varies_the_order_of_atomics(cuda_path):
    function, inputs = CASES["conv"]()
    first, second = (results(function, inputs, torch.float32) for _ in range(2))
    assert not all(map(torch.equal, first, second))


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_alone_and_none(cuda_path, name):
    small = {"conv": lambda: conv.case(conv.words(9, 5, 7), 7, 3, [(1, 5), (3, 4)])}
    small["softmax"] = lambda: softmax.case(20, 6, [5, 9])
    function, inputs = (CASES | small)[name]()
    # The copies' many atomics would add up in another order on each of the two sides.
    with deterministic() if name == "conv with copies" else contextlib.nullcontext():
        output, *grads = results(function, inputs, torch.float32)
        placed = [x.to(contract.DEVICE) for x in inputs]
        torch.testing.assert_close(function(*placed).cpu(), output)
        for i, x in enumerate(inputs):
            _, grad = results(
                lambda y, i=i: function(*placed[:i], y, *placed[i + 1 :]), [x], x.dtype
            )
            torch.testing.assert_close(grad, grads[i])


@on_shim
@pytest.mark.parametrize(
    ("path", "line"),
    [
        pytest.param(path, number, id=f"{path.name}:{number}")
        for path in sorted(shim.CSRC.glob("cuda/*"))
        for number, text in enumerate(path.read_text().splitlines(), 1)
        if "__syncthreads()" in text
    ],
)
def test_shim_catches_a_removed_barrier(cuda_path, path, line):
    # The barrier between the LSTM's phases also guards its mail, so either fault may come first.
    guards_mail = "finish_phase" in path.read_text().splitlines()[line - 1]
    memory = "(shared|global)" if guards_mail else "shared"
    with shim.without_barrier(path, line), pytest.raises(RuntimeError, match=f"race in {memory}"):
        results(*softmax.case(3, 40, [1] * 130), torch.float32)
        results(*conv.case(conv.words(2, 3, 4), 4, 1, [(1, 1)]), torch.float32)
        results(*mixed.lstm_case(2, 8, 16), torch.float32)


@on_shim
def test_shim_catches_an_access_out_of_bounds(cuda_path):
    class OneShort(torch.Tensor):
        nbytes = 20

    layer = torch.ones(2, 3), torch.ones(2, 6), "relu", False
    with pytest.raises(RuntimeError, match="write out of bounds"):
        shim.launch("highway_forward", (layer, torch.empty(2, 3).as_subclass(OneShort)))


def bad_id(alphabet, value, device):
    return FusedCharCNN(alphabet).to(device)(torch.tensor([[1, 2], [3, value]], device=device))


def bad_clusters(offsets, largest, target, device):
    weight = torch.randn(5, 3, device=device)
    clusters = Clusters(weight, weight[:, 0], torch.tensor(offsets, device=device), largest)
    return cluster_softmax(weight[:1], clusters, torch.tensor([target], device=device))


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        *((bad_id, (9, value), "character id out of range") for value in (9, -1, 2**32)),
        (bad_id, (99, -1), "character id out of range"),
        *((bad_clusters, ([0, 2, 5], 3, row), "target out of range") for row in (5, -2)),
        (bad_clusters, ([0, 2, 9], 7, 8), "the last to be the number of words"),
        (bad_clusters, ([0, 7, 5], 7, 0), "a rising sequence"),
        (bad_clusters, ([0, 2, 5], 2, 0), "the largest cluster"),
    ],
)
def test_bad_ids_trigger_an_assert(cuda_path, call, arguments, message):
    if cuda_path == "shim":
        with pytest.raises(RuntimeError, match=f"device-side assert triggered: .*{message}"):
            call(*arguments, "cpu")
        return
    # An assert spoils the GPU for the whole process.
    folders = [str(shim.HERE.parent), str(shim.HERE.parent / "ops")]
    code = f"import sys; sys.path += {folders}; import {__name__} as tests; "
    code += f"print(tests.{call.__name__}(*{arguments}, 'cuda').cpu())"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "device-side assert triggered" in child.stderr
    assert message in child.stdout + child.stderr


def huge(*shape, dtype=torch.bfloat16):
    """On the host, only the pages that are touched take any memory."""
    try:
        return torch.empty(shape, dtype=dtype, device=contract.DEVICE)
    except RuntimeError:
        pytest.skip("needs more memory")


@pytest.fixture
def far_end(cuda_path):
    if cuda_path == "gpu" and torch.cuda.get_device_properties(0).total_memory < 35e9:
        pytest.skip("needs more memory")
    with shim.only_last_blocks(64) if cuda_path == "shim" else contextlib.nullcontext():
        yield


def test_conv_past_two_billion_elements(far_end, monkeypatch):
    words = 2**24 + 8
    huge(words, 128)  # like the output
    _, inputs = conv.case(None, 4, 2, [(2, 128)])
    embedding, weight, bias = (x.to(contract.DEVICE, torch.bfloat16) for x in inputs)
    ids = torch.zeros(1, 1, dtype=torch.int64, device=contract.DEVICE).repeat(words, 1)
    ids[-3:, 0] = torch.arange(1, 4)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    with deterministic():  # which computes the last words, rather than copy them from the first
        output = char_conv(ids, embedding, [weight], [bias], ConvOptions())
    wide = embedding.float(), [weight.float()], [bias.float()]
    expected = char_conv_reference(ids[-4:], *wide, ConvOptions())
    torch.testing.assert_close(output[-4:], expected.bfloat16())


def test_highway_past_two_billion_elements(far_end):
    rows = 2**24 + 8
    x, logits = huge(rows, 128), huge(rows, 256)
    x[-4:], logits[-4:] = torch.randn(4, 128), torch.randn(4, 256)

    def run(x, logits):
        ops, options = torch.ops.charcnn, ("relu", False)
        found = ops.highway(x, logits, *options), *ops.highway_backward(x, x, logits, *options)
        return [tensor[-4:] for tensor in found]

    torch.testing.assert_close(run(x, logits), run(x[-4:], logits[-4:]), rtol=0, atol=0)


def test_softmax_past_two_billion_elements(cuda_path):
    words, dim, size = 2**20 + 256, 2048, 256
    weight, bias = huge(words, dim), huge(words).zero_()
    weight[-size:] = torch.randn(size, dim) / 50
    hidden = torch.randn(1, dim).to(weight).requires_grad_()
    offsets = torch.arange(0, words + 1, size, device=weight.device)

    def run(first):
        clusters = Clusters(
            weight[first:], bias[first:], offsets[: (words - first) // size + 1], size
        )
        output = cluster_softmax(hidden, clusters, offsets.new_tensor([words - first - 1]))
        return output, *torch.autograd.grad(output, hidden)

    torch.testing.assert_close(run(0), run(words - size), rtol=0, atol=0)


def network(device="cuda"):
    """A loss through all three ops, its inputs, and the parameters."""
    chars = FusedCharCNN(30, 4, [(1, 9), (3, 20)], device=device)
    gates, output = FusedHighway(29, 2, device=device), HierarchicalSoftmax(29, 500, device=device)
    ids, targets = conv.words(200, 9, 30).to(device), torch.randint(500, (200,), device=device)
    parameters = [p for module in (chars, gates, output) for p in module.parameters()]
    return lambda: output.nll(gates(chars(ids)), targets, 1 / 200), (ids, targets), parameters


def with_gradients(loss, parameters):
    value = loss()
    return [value.detach(), *torch.autograd.grad(value, parameters)]


@on_gpu
def test_graph_capture_on_another_stream(cuda_path):
    """A capture fails if anything synchronises, and misses work put on the wrong stream."""
    loss, inputs, parameters = network()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(loss, parameters)
    with torch.cuda.graph(graph, stream=stream):
        replayed = with_gradients(loss, parameters)
    for _ in range(2):
        for tensor in inputs:
            tensor.random_(30)
        graph.replay()
        with reference_backend():
            torch.testing.assert_close(replayed, with_gradients(loss, parameters))


@on_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(cuda_path, dtype):
    loss, _, parameters = network()
    exact = torch.cat([x.flatten() for x in with_gradients(loss, parameters)[1:]])
    mixed = with_gradients(torch.autocast("cuda", dtype)(loss), parameters)
    assert (torch.cat([x.flatten() for x in mixed[1:]]) - exact).norm() <= 0.05 * exact.norm()


@on_gpu
def test_compile(cuda_path):
    loss, _, parameters = network()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(with_gradients(f, parameters) for f in (compiled, loss)))


@on_gpu
def test_device_that_is_not_the_current_one(cuda_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    loss, _, parameters = network("cuda:1")
    ours = with_gradients(loss, parameters)
    assert torch.cuda.current_device() == 0
    with reference_backend():
        torch.testing.assert_close(ours, with_gradients(loss, parameters))
