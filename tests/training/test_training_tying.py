import json

import pytest
import torch

from charcnn_ext.models.saved import load_model
from charcnn_ext.models.tying import tying_penalty
from charcnn_ext.text import EOS_ID, IGNORE, UNK_ID
from charcnn_ext.training import configure
from charcnn_ext.training.recipes import PRESETS


def test_the_penalty_counts_each_known_word_once():
    """Row 0 only begins the batch, rows 4 and 5 are </s> and <unk>, and row 6 is padding."""
    index = torch.tensor([[0, 1], [2, 3], [2, 4], [5, 1]])
    targets = torch.tensor([[7, 3], [7, EOS_ID], [UNK_ID, 5], [2, IGNORE]])
    mapped, rows = (torch.randn(size, 4, requires_grad=True) for size in (7, 9))
    centre = rows.mean(0).detach()
    pairs = [(mapped[row], rows[word] - centre) for row, word in [(1, 5), (2, 7), (3, 3)]]
    expected = sum(1 - a @ b / (a.norm() * b.norm()) for a, b in pairs) / 3
    penalty = tying_penalty(mapped, rows, index, targets)
    torch.testing.assert_close(
        *((x, *torch.autograd.grad(x, [mapped, rows])) for x in (penalty, expected))
    )


@pytest.mark.parametrize("steps", [1, 3])
def test_a_batch_without_a_known_word_has_no_penalty(steps):
    mapped, rows = torch.zeros(1, 4, requires_grad=True), torch.zeros(3, 4)
    index = torch.zeros(steps, 2, dtype=torch.int64)
    penalty = tying_penalty(mapped, rows, index, torch.full_like(index, IGNORE))
    penalty.backward()
    assert penalty == 0 and not mapped.grad.any()


def test_tying_changes_the_update_but_not_the_loss_or_the_models_shape(runs):
    options = {"dropout": 0.0, "max_steps": 1}
    results = [runs.train(str(tying), tying=tying, **options) for tying in (0.0, 1.0)]
    assert runs.metrics("0.0")[0]["train_ppl"] == runs.metrics("1.0")[0]["train_ppl"]
    plain, tied = (load_model(result.folder)[0].state_dict() for result in results)
    assert plain.keys() == tied.keys()
    for name in ("output.weight", "encoder.highway.layers.0.weight"):
        assert not torch.allclose(plain[name], tied[name])


def test_a_hierarchical_softmax_is_not_tied(runs):
    for tying in (0.0, 1.0):
        runs.train(str(tying), tying=tying, softmax="hierarchical", max_steps=3)
    assert runs.outcome("0.0") == runs.outcome("1.0")


def test_the_tuned_recipe_ties_the_lstm_presets():
    tied = {name for name in PRESETS if configure(model=name, recipe="tuned").dropouts.tying}
    assert PRESETS.keys() - tied - {"ngram"} == {"window", "rnn"}


def test_fine_tuning_ties_only_if_asked(runs):
    base = runs.train("base", recipe="tuned", max_steps=1).folder
    assert configure(recipe="tuned", init_from=base).dropouts.tying == 0
    again = runs.train("again", init_from=base, tying=0.3, lr=1e-12, max_steps=1).folder
    torch.testing.assert_close(*(dict(load_model(f)[0].named_parameters()) for f in (base, again)))


def test_a_run_stored_without_the_option_resumes_untied(runs):
    runs.train("whole", recipe="tuned", tying=0.0)
    runs.train("parts", recipe="tuned", tying=0.0, max_steps=5)
    path = runs.root / "parts/training.json"
    stored = json.loads(path.read_text())
    del stored["options"]["dropouts"]["tying"]
    path.write_text(json.dumps(stored))
    runs.train("parts", recipe="tuned", resume=True)
    whole, parts = (runs.outcome(name)[0][:-1] for name in ("whole", "parts"))
    assert parts == whole
