"""Presets and recipes: the defaults that `--model` and `--recipe` choose."""

import dataclasses
from pathlib import Path
from typing import Any

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.saved import from_json, load_description
from charcnn_ext.training.config import TrainConfig
from charcnn_ext.training.run import stored_options

Options = dict[str, Any]

_WORDS: Options = {"encoder": "word", "highway_layers": 0}
_SMALL: Options = {"word_dim": 200, "hidden_size": 200}
_LARGE: Options = {"word_dim": 650, "hidden_size": 650}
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
    "window": _WORDS | {"context": "window", "num_layers": 1, "lr": 0.5, "input_dropout": 0.2},
    "rnn": _WORDS | {"context": "rnn", "num_layers": 1, "lr": 0.25, "input_dropout": 0.2},
    "ngram": {},
}

_TUNED: Options = {
    "optimizer": "adamw",
    "lr": 0.002,
    "schedule": "linear",
    "warmup_steps": 200,
    "weight_decay": 0.1,
    "average": 0.1,
    "dropout": 0.3,
    "input_dropout": 0.1,
    "weight_dropout": 0.2,
    "variational": True,
    "spell_rare": True,
}
RECIPES: dict[str, Options] = {"paper": {}, "tuned": _TUNED}
FINE_TUNING_LR_FACTOR = 0.25


def configure(**options: Any) -> TrainConfig:
    """A run's options from keywords named like the flags; the rest take their defaults.

    Those come from the resumed run if there is one, and otherwise from the preset and the recipe,
    with the architecture and text options of a model that is being fine-tuned.
    """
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


def _resumes(options: Options) -> bool:
    return bool(options.get("resume") and options.get("out"))


def _preset_defaults(model: str, options: Options) -> Options:
    recipe = options.get("recipe", "paper")
    return {"model": model} | PRESETS.get(model, {}) | RECIPES.get(recipe, {})


def _fine_tuning_defaults(options: Options) -> Options:
    network, lexicon = load_description(Path(options["init_from"]).expanduser())
    if not isinstance(network, ModelConfig):
        raise CharCNNError("--init-from needs a neural model; estimate an n-gram model afresh")
    fixed = dataclasses.asdict(network) | dataclasses.asdict(lexicon.text)

    def likeness(preset: str) -> tuple[bool, ...]:
        values = TrainConfig().flat() | PRESETS[preset]
        return tuple(values[name] == fixed[name] for name in ("context", "encoder", "hidden_size"))

    defaults = TrainConfig().flat() | _preset_defaults(max(PRESETS, key=likeness), options)
    return defaults | fixed | {"lr": defaults["lr"] * FINE_TUNING_LR_FACTOR}
