import pickle

import pytest
import torch

from charcnn_ext import HierarchicalSoftmax
from charcnn_ext.nn import FullSoftmax
from charcnn_ext.ops import reference_backend
from charcnn_ext.ops.dropout import dropout

LAYERS = {
    "full": lambda words, **kw: FullSoftmax(6, words, **kw),
    "random": lambda words, **kw: HierarchicalSoftmax(6, words, **kw),
    "counts": lambda words, **kw: HierarchicalSoftmax(6, words, counts=torch.rand(words), **kw),
    "uneven": lambda words, **kw: HierarchicalSoftmax(
        6, words, clusters=torch.randint(40, (words,)) ** 2 // 200, **kw
    ),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@each_layer
@pytest.mark.parametrize("words", [1, 2, 7, 300])
def test_every_method_describes_one_distribution(make, words):
    layer, hidden = make(words).double(), 3 * torch.randn(4, 5, 6).double()
    target = torch.randint(words, (4, 5))
    log_probs = layer.log_prob(hidden)
    torch.testing.assert_close(log_probs.exp().sum(-1), torch.ones(4, 5).double())
    expected = log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    output, loss = layer(hidden, target)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(loss, -expected.mean())
    with torch.no_grad():
        torch.testing.assert_close(layer.target_log_prob(hidden, target), expected)
    parameters = list(layer.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(layer.nll(hidden, target, 0.1), parameters),
        torch.autograd.grad(-0.1 * expected.sum(), parameters),
    )
    k = min(words, 3)
    torch.testing.assert_close(tuple(layer.topk(hidden, k)), tuple(log_probs.topk(k)))
    assert torch.equal(layer.predict(hidden), log_probs.argmax(-1))


@each_layer
def test_samples_follow_the_distribution(make):
    layer, hidden = make(11), 2 * torch.randn(1, 6)
    draws = [
        layer.sample(hidden.expand(40000, 6), torch.Generator().manual_seed(1)) for _ in range(2)
    ]
    assert torch.equal(*draws)
    frequencies = draws[0].bincount(minlength=11) / 40000
    torch.testing.assert_close(frequencies, layer.log_prob(hidden)[0].exp(), atol=0.01, rtol=0)


@each_layer
@pytest.mark.parametrize("reference", [False, True])
def test_each_row_is_drawn_from_its_own_distribution(make, reference):
    """By Kolmogorov's statistic, which passes this bound by chance once in a million times."""
    layer, hidden, count = make(5003), 4 * torch.randn(3, 6), 1500
    layer.bias.data[1::3] = -torch.inf
    with reference_backend(reference):
        draws = layer.sample(hidden.expand(count, 3, 6))
    for drawn, masses in zip(draws.T, layer.log_prob(hidden).exp(), strict=True):
        assert masses[drawn].min() > 0
        gaps = drawn.bincount(minlength=5003) / count - masses
        for order in (torch.arange(5003), masses.argsort()):
            assert gaps[order].cumsum(0).abs().max() < 2.7 / count**0.5


@each_layer
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("row", [0, 5002])
def test_a_certain_word_is_always_drawn(make, dtype, row):
    layer, hidden = make(5003, dtype=dtype), torch.randn(70, 6, dtype=dtype)
    layer.bias.data[row] = 1000
    if isinstance(layer, HierarchicalSoftmax):
        layer.cluster_bias.data[-1 if row else 0] = 1000
    assert torch.equal(layer.sample(hidden), layer.predict(hidden))


@each_layer
def test_sampling_compiles_to_one_graph(make):
    layer, hidden, draws = make(300), torch.randn(40, 6), []
    for sample in (layer.sample, torch.compile(layer.sample, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        draws.append(torch.stack([sample(hidden), sample(hidden)]))
    assert torch.equal(*draws)
    assert not torch.equal(*draws[1])


@each_layer
@pytest.mark.parametrize("tokens", [1, 700])
def test_nothing_is_drawn_from_nan(make, tokens):
    layer = make(300)
    layer.weight.data[:] = torch.nan
    with pytest.raises(RuntimeError, match="nan"):
        layer.sample(torch.randn(tokens, 6))


@each_layer
@pytest.mark.parametrize("ignore_index", [-100, 3])
def test_ignored_targets(make, ignore_index):
    layer, hidden = make(9, ignore_index=ignore_index), torch.randn(3, 6, requires_grad=True)
    target = torch.tensor([1, ignore_index, 8])
    output, loss = layer(hidden, target)
    assert output[1] == 0
    torch.testing.assert_close(loss, layer(hidden[::2], target[::2]).loss)
    (loss + layer.nll(hidden, target)).backward()
    assert hidden.grad.any(1).tolist() == [True, False, True]


@each_layer
def test_empty_batch(make):
    layer, hidden = make(9), torch.randn(0, 6)
    assert layer(hidden, torch.zeros(0, dtype=torch.int64)).output.shape == (0,)
    assert layer.log_prob(hidden).shape == (0, 9)
    assert layer.predict(hidden).shape == layer.sample(hidden).shape == (0,)


@each_layer
@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ([0, 9], IndexError, "expected 0 to 8, received 9"),
        ([0, -1], IndexError, "expected 0 to 8, received -1"),
        ([0.0, 1.0], TypeError, "expected an integer dtype"),
        ([0], ValueError, r"expected shape \(2,\), received \(1,\)"),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_bad_targets(make, target, error, message, grad):
    with pytest.raises(error, match=message), torch.set_grad_enabled(grad):
        make(9)(torch.randn(2, 6), torch.tensor(target))


def test_default_clusters_are_the_papers():
    sizes = HierarchicalSoftmax(4, 1000).clusters.bincount()
    assert len(sizes) == 32
    assert set(sizes.tolist()) == {31, 32}


def test_counts_group_words_of_like_frequency():
    layer = HierarchicalSoftmax(4, 6, counts=[1, 900, 5, 80, 0, 7], num_clusters=3)
    assert layer.clusters.tolist() == [2, 0, 2, 1, 2, 1]


def test_counts_make_no_cluster_too_probable_or_too_large():
    counts = 1e6 / torch.arange(10, 10010)
    clusters = HierarchicalSoftmax(4, 10000, counts=counts).clusters
    assert clusters.bincount(counts).max() <= 0.03 * counts.sum()
    assert clusters.bincount().max() <= 200


@pytest.mark.parametrize("counts", [[0] * 7, [3] * 7, [1e12] + [1] * 6, [9] + [0] * 6])
@pytest.mark.parametrize("num_clusters", [1, 3, 7])
def test_counts_fill_every_cluster(counts, num_clusters):
    layer = HierarchicalSoftmax(4, 7, counts=counts, num_clusters=num_clusters)
    assert layer.clusters.unique().tolist() == list(range(num_clusters))


@pytest.mark.parametrize("reference", [False, True])
def test_sparse_gradient_holds_the_touched_clusters(reference):
    layer = HierarchicalSoftmax(6, 9, clusters=[0, 1, 2] * 3, sparse=True)
    with reference_backend(reference):
        layer(torch.randn(3, 6), torch.tensor([0, 5, 3])).loss.backward()
    for parameter in (layer.weight, layer.bias):
        assert parameter.grad.coalesce().indices().tolist() == [[0, 1, 2, 6, 7, 8]]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_clusters_travel_with_the_state_dict(device):
    source = HierarchicalSoftmax(6, 9, clusters=[2, 0, 0, 1, 0, 0, 0, 2, 0])
    copy = HierarchicalSoftmax(6, 9, device=device)
    copy.load_state_dict(source.state_dict(), assign=device == "meta")
    hidden, target = torch.randn(9, 6), torch.arange(9)
    assert torch.equal(copy(hidden, target).output, source(hidden, target).output)


def test_a_module_pickled_without_the_rows_words_opens():
    layer, hidden = HierarchicalSoftmax(6, 30), torch.randn(5, 6)
    expected = layer.predict(hidden)
    del layer.row_words
    assert torch.equal(pickle.loads(pickle.dumps(layer)).predict(hidden), expected)


@each_layer
def test_the_best_values_have_gradients(make):
    layer, hidden = make(30), torch.randn(5, 6, requires_grad=True)
    sums = layer.topk(hidden, 3).values.sum(), layer.log_prob(hidden).topk(3).values.sum()
    leaves = [hidden, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in sums))


@pytest.mark.parametrize("clusters", [[0] * 9, [0, 1, 3] * 3, [0, 1, -1] * 3, [0, 1, 2]])
def test_damaged_clusters_do_not_load(clusters):
    layer = HierarchicalSoftmax(6, 9)
    with pytest.raises((ValueError, IndexError), match="expected"):
        layer.load_state_dict(layer.state_dict() | {"clusters": torch.tensor(clusters)})


@pytest.mark.parametrize("layer_type", [FullSoftmax, HierarchicalSoftmax])
@pytest.mark.parametrize("shared_dim", [None, 0, -2])
def test_nll_with_dropout_is_dropout_then_nll(layer_type, shared_dim):
    layer, target = layer_type(80, 1500), torch.randint(1500, (9, 20))
    hidden = torch.randn(9, 20, 80, requires_grad=True)
    leaves = [hidden, *layer.parameters()]
    with torch.random.fork_rng():
        expected = layer.nll(dropout(hidden, 0.5, shared_dim and shared_dim % 3), target, 0.01)
    actual = layer.nll(hidden, target, 0.01, dropout=0.5, shared_dim=shared_dim)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in (actual, expected)))
    layer.eval()
    assert layer.nll(hidden, target, dropout=0.5) == layer.nll(hidden, target)


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("grad", [False, True])
def test_half_precision_does_not_round_the_ranking(make, dtype, grad):
    layer, hidden = make(2000, dtype=dtype), torch.randn(500, 6).to(dtype)
    with torch.set_grad_enabled(grad):
        values, indices = layer.topk(hidden, 5)
    torch.testing.assert_close(values, layer.log_prob(hidden).gather(1, indices))
    best = layer.predict(hidden)
    exact = layer.double().log_prob(hidden.double())
    torch.testing.assert_close(exact.gather(1, indices), exact.topk(5).values, rtol=0, atol=1e-5)
    torch.testing.assert_close(exact[range(500), best], exact.amax(1), rtol=0, atol=1e-5)


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("grad", [False, True])
def test_half_precision_does_not_round_the_targets_log_probabilities(make, dtype, grad):
    layer, hidden = make(2000, dtype=dtype), torch.randn(500, 6).to(dtype)
    target = torch.randint(2000, (500,))
    with torch.set_grad_enabled(grad):
        output = layer(hidden, target).output
    exact = layer.double()(hidden.double(), target).output
    torch.testing.assert_close(output.double(), exact, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "query",
    [
        lambda layer, hidden: layer(hidden, torch.arange(50) * 40).output,
        lambda layer, hidden: layer.topk(hidden, 3),
        lambda layer, hidden: layer.sample(hidden, torch.Generator().manual_seed(0)),
    ],
    ids=["targets", "topk", "sample"],
)
@pytest.mark.usefixtures("cpu_path")
@torch.no_grad()
def test_half_precision_clusters_are_read_in_place(query, dtype):
    layer, hidden = LAYERS["uneven"](2000, dtype=dtype), torch.randn(50, 6).to(dtype)
    with torch.profiler.profile(record_shapes=True) as profile:
        narrow = query(layer, hidden)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert [50, 6] in copied
    assert not any(2000 in shape for shape in copied)
    torch.testing.assert_close(narrow, query(layer.float(), hidden.float()), rtol=0, atol=0)


@each_layer
@pytest.mark.parametrize("shape", [(), (1,), (7,), (1, 7), (7, 1, 2)])
@pytest.mark.parametrize("grad", [False, True])
def test_rankings_of_any_shape_in_chunks(make, shape, grad, monkeypatch):
    monkeypatch.setattr("charcnn_ext.nn.output_layer._LOG_PROBS_AT_ONCE", 900)
    layer, hidden = make(300).double().requires_grad_(grad), torch.randn(*shape, 6).double()
    expected = layer.log_prob(hidden).topk(3)
    torch.testing.assert_close(tuple(layer.topk(hidden, 3)), tuple(expected))
    assert torch.equal(layer.predict(hidden), expected.indices[..., 0])
