"""A hierarchical softmax follows its clusters, by whatever way they arrive."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from subjects import SUBJECTS, hidden_and_target, results
from torch import nn
from torch.testing import assert_close

from charcnn_ext import HierarchicalSoftmax

build = SUBJECTS["hierarchical_softmax"].build


def uneven():
    """As many clusters as `build` makes, and a larger one."""
    return HierarchicalSoftmax(6, 23, clusters=[0, 1, 2, 3] + [4] * 19)


def copy_into_state(source, _):
    module = build()
    for key, tensor in module.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    return module


def distributed_checkpoint(source, folder):
    module = build()
    checkpoint.save(source.state_dict(), checkpoint_id=folder, no_dist=True)
    checkpoint.load(module.state_dict(), checkpoint_id=folder, no_dist=True)
    return module


def assign_attributes(source, _):
    """As Transformers does, which also leaves the other buffers uninitialised."""
    module = HierarchicalSoftmax(6, 23, clusters=source.clusters, device="meta")
    for key, buffer in module.named_buffers():
        setattr(module, key, torch.full_like(buffer, 7, device="cpu"))
    for key, tensor in source.state_dict(keep_vars=True).items():
        setattr(module, key, copy.deepcopy(tensor))
    return module


def fill_empty(source, _):
    module = copy.deepcopy(source).to_empty(device="cpu")
    for key, tensor in module.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    return module


def copy_data_and_move(source, _):
    module = build()
    tensors = ([*x.parameters(), *x.buffers()] for x in (module, source))
    for ours, theirs in zip(*tensors, strict=True):
        ours.data.copy_(theirs)
    return module._apply(torch.clone)  # what `to` does for another device


def broadcast(source, _):
    module = build()
    for ours, theirs in zip(module.buffers(), source.buffers(), strict=True):
        ours.copy_(theirs)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(source.parameters()), module.parameters()
    )
    return module


LOADERS = [
    copy_into_state,
    distributed_checkpoint,
    assign_attributes,
    fill_empty,
    copy_data_and_move,
    broadcast,
    lambda *arguments: copy.deepcopy(copy_into_state(*arguments)),
    lambda *arguments: copy.deepcopy(assign_attributes(*arguments)),
    lambda *arguments: pickle.loads(pickle.dumps(copy_into_state(*arguments))),
]
CALLS = {
    "gradients": results,
    "forward": torch.no_grad()(lambda module, inputs: module(*inputs)),
    "log_prob": lambda module, inputs: module.log_prob(inputs[0]),
    "topk": lambda module, inputs: module.topk(inputs[0], 3),
    "predict": lambda module, inputs: module.predict(inputs[0]),
    "sample": lambda module, inputs: module.sample(inputs[0], torch.Generator().manual_seed(0)),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("load", LOADERS)
def test_the_first_call_after_loading_is_right(load, call, tmp_path):
    source, inputs = uneven(), hidden_and_target(5, 7)
    assert_close(CALLS[call](load(source, tmp_path), inputs), CALLS[call](source, inputs))


def test_functional_call_takes_another_state_and_leaves_the_module_its_own():
    module, other, inputs = build(), uneven(), hidden_and_target(5, 7)
    before = module(*inputs)
    assert_close(torch.func.functional_call(module, other.state_dict(), inputs), other(*inputs))
    assert_close(module(*inputs), before)


def test_an_ensemble_has_each_members_clusters(monkeypatch):
    monkeypatch.setattr(HierarchicalSoftmax, "forward", HierarchicalSoftmax.log_prob)
    members, hidden = [build(), uneven()], torch.randn(4, 6)
    call = torch.vmap(lambda state: torch.func.functional_call(members[0], state, hidden))
    expected = torch.stack([member(hidden) for member in members])
    assert_close(call(torch.func.stack_module_state(members)), expected)


def test_a_module_built_in_inference_mode_follows_too():
    source, inputs = uneven(), hidden_and_target(5, 7)
    with torch.inference_mode():
        for load in (copy_into_state, assign_attributes, lambda x, _: copy.deepcopy(x)):
            module = load(source, None)
            assert_close(module(*inputs), source(*inputs))
            offsets = module.offsets
            module(*inputs)
            assert module.offsets is offsets


def test_one_state_dict_can_be_filled_again():
    module, inputs = build(), hidden_and_target(5, 7)
    state = module.state_dict()
    for source in (uneven(), build(), uneven()):
        for key, tensor in source.state_dict().items():
            state[key].copy_(tensor)
        assert_close(module(*inputs), source(*inputs))
        module.load_state_dict(state)


def test_training_can_follow_a_first_call_in_inference_mode():
    source, inputs = uneven(), hidden_and_target(5, 7)
    module = copy_into_state(source, None)
    with torch.inference_mode():
        module(*inputs)
    assert_close(results(module, inputs), results(source, inputs))


def test_writing_the_same_clusters_keeps_the_index():
    module, inputs = build(), hidden_and_target(5, 7)
    offsets = module.offsets
    module.clusters.copy_(module.clusters.clone())
    module(*inputs)
    assert module.offsets is offsets


def test_a_graph_refuses_clusters_that_it_cannot_follow():
    torch.compiler.reset()
    source, inputs = uneven(), hidden_and_target(5, 7)
    module = copy_into_state(source, None)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for graph in (compiled, torch.export.export(module, inputs).module()):
        with pytest.raises(RuntimeError, match="changed without load_state_dict"):
            graph(*inputs)
    module.load_state_dict(module.state_dict())
    assert_close(compiled(*inputs), source(*inputs))


def test_averaged_clusters_are_refused():
    module = HierarchicalSoftmax(6, 400)
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    average = torch.optim.swa_utils.AveragedModel(module, multi_avg_fn=update, use_buffers=True)
    for _ in range(2):
        average.update_parameters(module)
    with pytest.raises(ValueError, match="clusters: expected 20 in use"):
        average(*hidden_and_target(5, 7))


def test_the_index_is_real_when_only_the_parameters_are_on_the_meta_device():
    """As under Accelerate's init_empty_weights."""
    hook = nn.modules.module.register_module_parameter_registration_hook
    with hook(lambda _, __, parameter: nn.Parameter(parameter.to("meta"))):
        module = build()
    assert module.weight.is_meta
    assert not any(buffer.is_meta for buffer in module.buffers())
