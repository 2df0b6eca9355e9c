"""Each kind of encoder that FusedCharCNN replaces gives the same outputs and trains the same."""

from functools import partial

import originals
import pytest
import torch
from subjects import loss_of, words
from torch.testing import assert_close

from charcnn_ext import FusedCharCNN
from charcnn_ext.ops import reference_backend
from charcnn_ext.ops.dropout import dropout

IMAGES = [(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 1, 2), (0, 3, 2, 1)]
ORIGINALS = {
    "elmo": originals.Elmo,
    "character-bert": originals.CharacterBert,
    "many-langs": originals.ManyLangs,
    "fairseq": originals.Fairseq,
    "cnn-encoder": originals.CnnEncoder,
    "ncrf": lambda: originals.Ncrf().eval(),
    "cs224n": originals.Cs224n,
    "no-biases": partial(originals.Port, bias=False),
    **{f"conv2d-{image}": partial(originals.Port, image) for image in IMAGES},
    **{f"padded-conv2d-{image}": partial(originals.Port, image, padding=2) for image in IMAGES},
}


def train(module, ids):
    """The outputs of three steps."""
    torch.manual_seed(1)
    outputs = []
    for _ in range(3):
        outputs.append(module(ids))
        module.zero_grad()
        loss_of(outputs[-1]).backward()
        for parameter in module.parameters():
            parameter.data -= 0.01 * parameter.grad
    return outputs


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("name", ORIGINALS)
def test_swap_train_and_move_back(name, reference):
    original, destination = ORIGINALS[name]().double(), ORIGINALS[name]().double()
    fused, ids = original.swap(), original.ids()
    with reference_backend(reference):
        assert_close(train(fused, ids), train(original, ids), rtol=1e-10, atol=1e-10)
    fused.to_torch(**destination.layers())
    assert_close(destination.state_dict(), original.state_dict(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("reference", [False, True])
def test_character_dropout(reference):
    original = originals.Ncrf().double()
    fused, ids = original.swap(), original.ids()
    if not reference:  # the same mask as the kernels draw; the reference draws torch's
        original.char_drop.forward = partial(dropout, rate=0.5)
    with reference_backend(reference):
        assert_close(train(fused, ids), train(original, ids), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", ORIGINALS)
def test_float32_outputs(name):
    original = ORIGINALS[name]().eval()
    ids = original.ids()
    assert_close(original.swap()(ids), original(ids))


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"highway_layers": 1}, {"output_dim": 5}, {"char_dropout": 0.3}]
)
def test_caller_writes_into_the_output(options, reference):
    module, ids = FusedCharCNN(11, 4, [(2, 5)], **options), words(3, 8, 6)
    special, symbol = ids[..., 3] == 0, torch.randn(5, requires_grad=True)

    def results(write):
        torch.manual_seed(1)
        with reference_backend(reference):
            output = write(module(ids))
        return output, torch.autograd.grad(loss_of(output), [symbol, *module.parameters()])

    in_place = results(lambda output: output.index_put_((special,), symbol))
    assert_close(in_place, results(lambda output: output.index_put((special,), symbol)))


def test_masked_filter_wider_than_the_word_gives_zero_and_no_gradient():
    module = FusedCharCNN(11, 4, [(2, 3), (5, 4)], mask_padding=True)
    output = module(torch.tensor([[1, 2, 3, 4, 0, 0], [5, 6, 0, 0, 0, 0]]))
    output.sum().backward()
    assert output[:, :3].all()
    assert not output[:, 3:].any()
    assert not any(parameter.grad.any() for parameter in module.convs[1].parameters())


def test_masked_word_does_not_depend_on_its_batch():
    module = originals.CnnEncoder().double().swap()
    ids = words(20, 30, num_chars=40)
    alone = torch.stack([module(word[word != 0]) for word in ids])
    assert_close(module(ids), alone, rtol=1e-12, atol=1e-12)


def test_batch_shorter_than_the_widest_filter_is_padded():
    original = originals.ManyLangs()
    ids = torch.randint(5000, (4, 2))
    assert_close(original.swap()(ids), original(torch.nn.functional.pad(ids, (0, 5), value=5997)))
