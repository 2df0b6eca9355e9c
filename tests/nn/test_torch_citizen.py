"""The modules under torch's eager-mode machinery."""

import copy
import io
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from subjects import SUBJECTS, cast, first, loss_of, results, words
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from charcnn_ext import FusedCharCNN
from charcnn_ext.nn import FullSoftmax
from charcnn_ext.ops import native, reference_backend


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]


@pytest.fixture
def launches(monkeypatch):
    """(kernel, arguments) for each launch on the CPU."""
    kernels, calls = native.cpu(), []

    class Recorder:
        def __getattr__(self, name):
            def record(context, arguments):
                calls.append((name, arguments))
                return getattr(kernels, name)(context, arguments)

            return record

    monkeypatch.setattr(native, "cpu", Recorder)
    return calls


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_near(module, inputs, dtype, call=None):
    """Against float64, the kernels err by no more than plain torch does at this precision."""
    exact = results(copy.deepcopy(module).double(), cast(inputs, torch.float64))
    with reference_backend(), torch.backends.mkldnn.flags(enabled=False):
        plain = results(module, inputs, call)
    for ours, theirs, truth in zip(results(module, inputs, call), plain, exact, strict=True):
        rounding = torch.finfo(dtype).eps * truth.norm()
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + rounding


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("low_inputs", [False, True])
def test_autocast(subject, dtype, low_inputs):
    module, inputs = subject.build(), subject.inputs(5, 7)
    inputs = cast(inputs, dtype) if low_inputs else inputs
    assert_near(module, inputs, dtype, torch.autocast("cpu", dtype)(module.forward))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(subject, dtype):
    module, inputs = subject.build(dtype=dtype), cast(subject.inputs(5, 7), dtype)
    assert {parameter.dtype for parameter in module.parameters()} == {dtype}
    assert first(module(*inputs)).dtype == dtype or hasattr(module, "log_prob")  # may be float32
    assert_near(module, inputs, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_under_autocast_to_the_other_type(subject, dtype):
    module, inputs = subject.build(dtype=dtype), cast(subject.inputs(5, 7), dtype)
    other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    ours = results(module, inputs, torch.autocast("cpu", other)(module.forward))
    for value, expected in zip(ours, results(module, inputs), strict=True):
        assert (value - expected).norm() <= 2**-4 * expected.norm()


def test_topk_of_float16_weights_under_default_autocast():
    module, hidden = FullSoftmax(8, 50).half(), torch.randn(3, 8).half()
    with torch.autocast("cpu"):
        values = module.topk(hidden, 4).values
    assert_close(values, module.topk(hidden, 4).values)


def test_inference_mode(subject):
    module, inputs = subject.build(), subject.inputs(5, 7)
    with torch.inference_mode():
        output = first(module(*(x.clone() for x in inputs)))
        assert_same(first(copy.deepcopy(module)(*inputs)), output)
    assert_close(results(module, inputs)[0], output)  # and training still works afterwards


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(subject, reentrant):
    module, inputs = subject.build(), subject.inputs(5, 7)
    expected = results(module, inputs)
    # The reentrant kind needs an input that has a gradient.
    output = checkpoint(
        lambda one: one * first(module(*inputs)),
        torch.ones((), requires_grad=True),
        use_reentrant=reentrant,
    )
    loss_of(output).backward()
    actual = [output, *(parameter.grad for parameter in module.parameters())]
    assert_close(actual, expected[: len(actual)])


def run_rank(rank, folder):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    store = dist.FileStore(str(folder / "store"), 2)
    group = dist.ProcessGroup(store, rank, 2)
    backend = dist.ProcessGroupGloo(store, rank, 2, options)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
    for subject in SUBJECTS.values():
        torch.manual_seed(0)
        module, batches = subject.build(), [subject.inputs(5, 7), subject.inputs(3, 2)]
        sum(loss_of(first(module(*batch))) / 2 for batch in batches).backward()
        # The second rank starts from other weights and clusters, and must get the first's.
        replica = subject.build() if rank else copy.deepcopy(module)
        wrapped = DistributedDataParallel(replica, process_group=group)
        for _ in range(2):  # a parameter left without a gradient shows in the second step
            wrapped.zero_grad()
            loss_of(first(wrapped(*batches[rank]))).backward()
        assert_close(*([p.grad for p in model.parameters()] for model in (wrapped, module)))
    backend.barrier().wait()
    os._exit(0)  # gloo can hang while it is torn down


@pytest.mark.skipif(not dist.is_gloo_available(), reason="torch was built without gloo")
def test_ddp(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)


def test_any_one_parameter_may_be_the_only_trainable_one(subject):
    module, inputs = subject.build(), subject.inputs(5, 7)
    for parameter, expected in zip(module.parameters(), results(module, inputs)[1:], strict=False):
        module.requires_grad_(False)
        parameter.requires_grad_()
        assert_close(torch.autograd.grad(loss_of(first(module(*inputs))), parameter)[0], expected)


def test_frozen_module_saves_nothing(subject):
    module, saved = subject.build().requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        assert not first(module(*subject.inputs(5, 7))).requires_grad
    assert not saved


def test_frozen_parameters_cost_no_gradient_work(launches):
    module = FusedCharCNN(11, 4, [(1, 3), (4, 5)], highway_layers=1, output_dim=6)

    def backward_launches(trainable):
        module.requires_grad_(False)
        trainable.requires_grad_()
        loss = module(words(20, 7)).sum()
        launches.clear()
        loss.backward()
        return [name for name, _ in launches]

    assert backward_launches(module.projection) == ["sum_rows", "matmul"]
    through_highway = ["sum_rows", "matmul", "highway_backward", "matmul"]
    assert backward_launches(module.highway) == through_highway
    assert backward_launches(module.convs[1]) == [*through_highway, "char_conv_backward"]
    _, _, embedding, weights, biases, _ = launches[-1][1]
    wanted = [grad is not None for grad in (embedding, *weights, *biases)]
    assert wanted == [False, False, True, False, True]


def through_torch_save(module, _):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_safetensors(module, subject):
    other = subject.build()
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    return other


def assigned_to_meta(module, subject):
    with torch.device("meta"):
        other = subject.build()
    other.load_state_dict(module.state_dict(), assign=True)
    return other


def emptied_from_meta(module, subject):
    other = subject.build(device="meta").to_empty(device="cpu")
    other.load_state_dict(module.state_dict())
    return other


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda module, _: pickle.loads(pickle.dumps(module)),
        lambda module, _: copy.deepcopy(module),
        through_torch_save,
        through_safetensors,
        assigned_to_meta,
        emptied_from_meta,
    ],
)
def test_copies(subject, duplicate):
    module, inputs = subject.build(), subject.inputs(5, 7)
    expected = results(module, inputs)
    assert_same(results(duplicate(module, subject), inputs), expected)


def test_other_devices_use_the_reference(subject, launches):
    module, inputs = subject.build(device="meta"), subject.inputs(5, 7)
    assert all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    actual = results(module, [x.to("meta") for x in inputs])
    assert not launches
    assert [x.shape for x in actual] == [x.shape for x in results(subject.build(), inputs)]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_reset_parameters_after_meta(one_by_one):
    module = FusedCharCNN(11, 4, [(2, 3)], highway_layers=1, output_dim=2, device="meta")
    for parameter in module.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    holders = [layer for layer in module.modules() if list(layer.parameters(recurse=False))]
    for layer in holders if one_by_one else [module]:
        layer.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert not module.embedding.weight[0].any()
    assert module.highway.layers[0].bias[3:].tolist() == [-2] * 3


def test_python_threads(subject):
    module, batches = subject.build(), [subject.inputs(rows, 7) for rows in range(1, 41)]
    expected = [results(module, batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda batch: results(module, batch), batches)), expected)


def test_kernels_release_the_gil():
    x, weight, output = torch.ones(200, 200), torch.ones(200, 200), torch.empty(200, 200)
    kernel = lambda: native.launch("matmul", x.device, (x, False, weight, False, None, output))  # noqa: E731
    kernel()
    start, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(start.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if a kernel lets it
    try:
        thread.start()
        start.set()
        assert any(kernel() or ran for _ in range(20000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_second_derivative_raises_and_the_reference_has_one(subject):
    module, inputs = subject.build().double(), cast(subject.inputs(3, 5), torch.float64)
    name, parameter = list(module.named_parameters())[-1]

    def function(value):
        return first(torch.func.functional_call(module, {name: value}, inputs))

    with pytest.raises(RuntimeError, match=r"no second derivative.*reference_backend"):
        torch.autograd.grad(function(parameter).sum(), parameter, create_graph=True)
    with reference_backend():
        assert torch.autograd.gradgradcheck(function, [parameter], fast_mode=True)


def test_torch_func_grad(subject):
    module, inputs = subject.build(), subject.inputs(5, 7)
    grads = torch.func.grad(
        lambda values: loss_of(first(torch.func.functional_call(module, values, inputs)))
    )(dict(module.named_parameters()))
    assert_close(list(grads.values()), results(module, inputs)[1 : 1 + len(grads)])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own, on its first dual tensor
def test_forward_mode_derivative(subject):
    module, inputs = subject.build().double(), cast(subject.inputs(3, 5), torch.float64)
    names, values = zip(*module.named_parameters(), strict=True)

    def function(*values):
        parameters = dict(zip(names, values, strict=True))
        return first(torch.func.functional_call(module, parameters, inputs))

    assert torch.autograd.gradcheck(
        function, values, check_forward_ad=True, check_backward_ad=False, fast_mode=True
    )


def test_vmap():
    module, ids = SUBJECTS["char_cnn"].build(), words(3, 5, 7)
    assert_close(torch.vmap(module)(ids), module(ids))


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_changed_through_data(subject, frozen):
    module, inputs = subject.build().eval().requires_grad_(not frozen), subject.inputs(5, 7)
    for change in (lambda p: p.data.mul_(1.5), lambda p: setattr(p, "data", p.data + 0.1)):
        for parameter in module.parameters():
            module(*inputs)
            change(parameter)
            actual = first(module(*inputs))
            with reference_backend():
                assert_close(actual, first(module(*inputs)))


@pytest.mark.parametrize("frozen", [False, True])
def test_autograd_functions_run_only_for_a_gradient(subject, frozen):
    module, inputs = subject.build(), subject.inputs(5, 7)

    def run():
        with torch.profiler.profile() as profile:
            output = first(module(*inputs))
        return output, [event.name for event in profile.events() if event.name.endswith("Function")]

    expected, functions = run()
    assert functions
    module.requires_grad_(not frozen)
    with torch.set_grad_enabled(frozen):
        output, functions = run()
    assert not functions
    assert not output.requires_grad
    assert_close(output, expected)
