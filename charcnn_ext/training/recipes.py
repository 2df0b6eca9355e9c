"""Presets and recipes: the defaults that `--model` and `--recipe` choose."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.saved import from_json, load_description
from charcnn_ext.training.config import TrainConfig
from charcnn_ext.training.run import stored_options

Options = dict[str, Any]

_WORDS: Options = {"encoder": "word", "highway_layers": 0}
_SMALL: Options = {"word_dim": 200, "hidden_size": 200}
_LARGE: Options = {"word_dim": 650, "hidden_size": 650}
_ADAMW: Options = {
    "optimizer": "adamw",
    "schedule": "linear",
    "warmup_steps": 200,
    "weight_decay": 0.1,
    "head_start": True,
}
# The paper has no recipe for the two older models, and SGD at its rates does not suit them.
_OLDER = _WORDS | _ADAMW | {"num_layers": 1, "epochs": 12, "dropout": 0.3, "input_dropout": 0.3}
_OLDER |= {"tying": 0.0}  # it did not help the Elman network
PRESETS: dict[str, Options] = {
    "char-small": {},
    "char-large": {
        "filters": (50, 100, 150, 200, 200, 200, 200),
        "highway_layers": 2,
        "hidden_size": 650,
    },
    "word-small": _WORDS | _SMALL,
    "word-large": _WORDS | _LARGE,
    "morph-small": _WORDS | _SMALL | {"encoder": "morph"},
    "morph-large": _WORDS | _LARGE | {"encoder": "morph"},
    "window": _OLDER | {"context": "window", "window": 6, "lr": 0.002},
    "rnn": _OLDER | {"context": "rnn", "lr": 0.002},
    "ngram": {},
}
_TUNED_SMALL = {"lr": 0.005, "weight_decay": 0.2, "dropout": 0.3}
_TUNED_LARGE = {"lr": 0.003, "weight_decay": 0.4, "dropout": 0.55}
TUNED_EPOCHS = 25
FINE_TUNING_LR_FACTOR = 0.25


def configure(**options: Any) -> TrainConfig:
    """A run's options from keywords named like the flags; the rest take their defaults.

    Those come from the resumed run if there is one, and otherwise from the preset and the recipe,
    with the architecture and text options of a model that is being fine-tuned.
    """
    options = {name: _plain(value) for name, value in options.items()}
    stored = stored_options(Path(options["out"])) if _resumes(options) else None
    if stored:
        defaults = stored.flat() | {"max_steps": None, "json": False}
    elif options.get("init_from"):
        defaults = _fine_tuning_defaults(options)
    else:
        defaults = _preset_defaults(options.get("model", "char-small"), options)

    values = TrainConfig().flat() | defaults | options
    grouped = {
        name: {key: values.pop(key) for key in group}
        if isinstance(group, dict)
        else values.pop(name)
        for name, group in dataclasses.asdict(TrainConfig()).items()
    }
    return from_json(TrainConfig, grouped | values)


def _plain(value: Any) -> Any:
    """Paths and NumPy's numbers, as a sweep gives them, in the types that a run stores."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _resumes(options: Options) -> bool:
    return bool(options.get("resume") and options.get("out"))


def _preset_defaults(model: str, options: Options) -> Options:
    recipe = _tuned(model, options.get("epochs")) if options.get("recipe") == "tuned" else {}
    # Without a head start, the first steps switch off nearly all of an MLP's ReLUs for good.
    start = {"head_start": True} if options.get("mlp_layers") else {}
    return {"model": model} | start | recipe | PRESETS.get(model, {})


def _tuned(model: str, epochs: object) -> Options:
    """A shorter run has less time to overfit, so it gets less dropout."""
    sized = _TUNED_LARGE if model.endswith("large") else _TUNED_SMALL
    length = epochs / TUNED_EPOCHS if isinstance(epochs, int) and epochs > 0 else 1
    return (
        _ADAMW
        | sized
        | {"dropout": round(sized["dropout"] * min(1, length) ** 0.5, 2)}
        | {"epochs": TUNED_EPOCHS, "average": 0.1, "outer_decay_factor": 0.1}
        | {"activation_penalty": 5.0, "tying": 0.3, "shuffle": True, "spell_rare": True}
    )


def _fine_tuning_defaults(options: Options) -> Options:
    network, lexicon = load_description(Path(options["init_from"]).expanduser())
    if not isinstance(network, ModelConfig):
        raise CharCNNError("--init-from needs a neural model; estimate an n-gram model afresh")
    fixed = dataclasses.asdict(network) | dataclasses.asdict(lexicon.text)

    def likeness(preset: str) -> tuple[bool, ...]:
        values = TrainConfig().flat() | PRESETS[preset]
        return tuple(values[name] == fixed[name] for name in ("context", "encoder", "hidden_size"))

    defaults = TrainConfig().flat() | _preset_defaults(max(PRESETS, key=likeness), options)
    # The tying penalty's map is not saved, and a new one would pull trained weights at random.
    return defaults | fixed | {"lr": defaults["lr"] * FINE_TUNING_LR_FACTOR, "tying": 0.0}
