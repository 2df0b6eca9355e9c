"""The modules under torch.compile, torch.export and ONNX export, and their ops under opcheck."""

import re

import onnx
import onnxruntime
import pytest
import shim
import torch
from subjects import SUBJECTS, first, results, words
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from charcnn_ext import FusedCharCNN
from charcnn_ext.nn import FullSoftmax, FusedLSTM
from charcnn_ext.ops import sgd_step
from charcnn_ext.ops.dispatch import REVISION

SIZES = [(9, 12), (8, 3), (3, 4)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class OurCalls(TorchDispatchMode):
    """Records the first call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "charcnn":
            self.calls.setdefault(
                op, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
            )
        return op(*args, **kwargs or {})


def opcheck(calls):
    for op, arguments in calls.items():
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Autograd):
            arguments = tree_map_only(
                torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), arguments
            )
        torch.library.opcheck(op, arguments)


def test_opcheck_on_every_op(monkeypatch):
    with OurCalls() as recorder:
        for subject in SUBJECTS.values():
            results(subject.build(), subject.inputs(5, 7))
        softmax, inputs = SUBJECTS["full_softmax"].build(), SUBJECTS["full_softmax"].inputs(5, 7)
        results(softmax, inputs, lambda *xs: softmax.nll(*xs, dropout=0.5))
        two_levels = SUBJECTS["hierarchical_softmax"].build()
        results(two_levels, inputs[:1], two_levels.log_prob)
        two_levels.predict(inputs[0])
        two_levels.sample(inputs[0])
        two_levels.requires_grad_(False)(*inputs)
        FullSoftmax(6, 70).requires_grad_(False).topk(inputs[0], 2)
        SUBJECTS["lstm"].build().requires_grad_(False)(inputs[0])
    gather_rows = getattr(torch.ops.charcnn.gather_rows, REVISION)
    recorder.calls[gather_rows] = torch.randn(3, 4), torch.tensor([2, 2])
    opcheck(recorder.calls)

    shim.install(monkeypatch)
    shim.act_as_gpu(monkeypatch)
    lstm, softmax = FusedLSTM(3, 5), FullSoftmax(5, 9)
    with OurCalls() as on_gpu:
        with torch.autocast("cpu", torch.bfloat16):
            loss = softmax.nll(lstm(torch.randn(2, 3, 3))[0], torch.randint(9, (2, 3)))
        loss.backward()
        sgd_step(softmax.parameters(), 0.5, 5.0)
    opcheck(on_gpu.calls)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if "charcnn::" in name}
    assert {op.name() for op in recorder.calls | on_gpu.calls} == registered


@pytest.mark.parametrize("name", SUBJECTS)
@torch._dynamo.config.patch(allow_rnn=True)  # torch asks this for any nn.LSTM
def test_one_graph_serves_every_shape(name):
    subject, backend = SUBJECTS[name], CompileCounterWithBackend("aot_eager")
    module = subject.build()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    results(module, subject.inputs(5, 7), compiled)
    assert "charcnn." in backend.graphs[-1].code
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in (subject.inputs(*size) for size in SIZES):
            assert_close(results(module, inputs, compiled), results(module, inputs))


@pytest.mark.parametrize("name", SUBJECTS)
@torch._dynamo.config.patch(allow_rnn=True)
@torch.no_grad()
def test_one_graph_serves_inference(name):
    subject, backend = SUBJECTS[name], CompileCounterWithBackend("aot_eager")
    module = subject.build()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    compiled(*subject.inputs(5, 7))
    assert "charcnn." in backend.graphs[-1].code
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in (subject.inputs(*size) for size in SIZES):
            assert_close(compiled(*inputs), module(*inputs))


def test_distinct_words_neither_break_nor_recompile_a_static_graph():
    module, backend = SUBJECTS["char_cnn"].build(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, dynamic=False, backend=backend)
    for distinct in (5, 1, 2, 12):
        ids = torch.randint(11, (distinct, 7))[torch.arange(12) % distinct]
        assert_close(results(module, [ids], compiled), results(module, [ids]))
    assert backend.frame_count == 1


def test_compiled_character_dropout():
    module = FusedCharCNN(11, 4, [(3, 5)], conv_padding=1, char_dropout=0.5)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for ids in (words(5, 7), words(9, 12)):
        with torch.random.fork_rng():
            expected = results(module, [ids])
        assert_close(results(module, [ids], compiled), expected)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_compiled_full_softmax_loss(rate):
    subject = SUBJECTS["full_softmax"]
    module = subject.build()

    def loss(hidden, target):
        return module.nll(hidden, target, dropout=rate, shared_dim=0)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (subject.inputs(5, 7), subject.inputs(9, 12)):
        with torch.random.fork_rng():
            expected = results(module, inputs, loss)
        assert_close(results(module, inputs, compiled), expected)


def test_compiled_predictions():
    subject = SUBJECTS["hierarchical_softmax"]
    module = subject.build()
    log_prob, predict = (
        torch.compile(method, fullgraph=True, dynamic=True, backend="aot_eager")
        for method in (module.log_prob, module.predict)
    )
    for hidden, _ in (subject.inputs(5, 7), subject.inputs(9, 12)):
        assert_close(
            results(module, [hidden], log_prob), results(module, [hidden], module.log_prob)
        )
        assert torch.equal(predict(hidden), module.predict(hidden))


def test_inductor():
    subject = SUBJECTS["char_cnn"]
    module = subject.build()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for inputs in (subject.inputs(*size) for size in SIZES):
        assert_close(results(module, inputs, compiled), results(module, inputs))


def test_compiled_graphs_name_the_revision_of_the_ops():
    """Or torch's cache on disk would give a new release the backward pass of an old one."""
    subject, code = SUBJECTS["char_cnn"], []

    def backend(graph, _):
        code.append(graph.code)
        return graph

    torch.compile(subject.build(), fullgraph=True, backend=backend)(*subject.inputs(5, 7))
    assert set(re.findall(r"ops\.charcnn\.\w+\.(\w+)", code[0])) == {REVISION}


def dynamic_case(name):
    """A module, example inputs, their dynamic axes, and inputs of other shapes."""
    subject = SUBJECTS[name]
    rows, columns = torch.export.dims("rows", "columns")
    sizes = [*SIZES, (2, 2), (1, 1)]
    axes = {0: rows, 2 if "char_cnn" in name else 1: columns}
    if name == "lstm":  # torch fixes the number of steps of any nn.LSTM
        sizes, axes = [(5, batch) for _, batch in sizes], {1: columns}
    example = subject.inputs(5, 7)
    return (
        subject.build().eval(),
        example,
        [axes] * len(example),
        [subject.inputs(*s) for s in sizes],
    )


@pytest.mark.parametrize("name", SUBJECTS)
def test_export(name):
    module, example, axes, others = dynamic_case(name)
    program = torch.export.export(module, example, dynamic_shapes=axes)
    assert "ops.charcnn" not in program.graph_module.code
    exported = program.module()
    for inputs in others:
        assert_close(first(exported(*inputs)), first(module(*inputs)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_holds_for_other_lengths():
    module = SUBJECTS["masked_char_cnn"].build()
    traced = torch.jit.trace(module, words(5, 7))
    for ids in (words(9, 12), words(3, 1)):
        assert_close(traced(ids), module(ids))


def assert_onnx_agrees(path, module, batches):
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for inputs in batches:
        feed = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs, strict=True)}
        assert_close(torch.from_numpy(session.run(None, feed)[0]), first(module(*inputs)))


def test_onnx_with_no_extra_arguments(tmp_path):
    module, path = SUBJECTS["char_cnn"].build().eval(), tmp_path / "model.onnx"
    torch.onnx.export(module, (words(5, 7),), path)
    assert_onnx_agrees(path, module, [(words(5, 7),)])


@pytest.mark.parametrize("name", SUBJECTS)
def test_onnx_with_dynamic_shapes(name, tmp_path):
    module, example, axes, others = dynamic_case(name)
    torch.onnx.export(module, example, tmp_path / "model.onnx", dynamic_shapes=axes)
    assert_onnx_agrees(tmp_path / "model.onnx", module, others)
