"""The runs of each table. A run that two tables share has one name, and is made once."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Run:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords for `charcnn_ext.training.configure`."""
    published: float | None = None
    """Test perplexity on the same text in Kim et al. (2016) or Mikolov's thesis."""
    corpus: str = "ptb"
    train_words: int | None = None
    """Train on the corpus's first lines, up to this many words."""
    mixes: tuple[str, str] | None = None
    """Train nothing, but mix these two runs, a neural and an n-gram model."""


def ptb(model: str, suffix: str = "", published: float | None = None, **options: Any) -> Run:
    name = "-".join(filter(None, ["ptb", model, suffix]))
    return Run(name, {"model": model, **options}, published)


def language(corpus: str) -> list[Run]:
    models = ("word-small", "morph-small", "char-small")
    return [
        Run(f"{corpus}-4gram", {"model": "ngram", "order": 4}, corpus=corpus),
        *(Run(f"{corpus}-{model}", {"model": model}, corpus=corpus) for model in models),
    ]


def hierarchical(run: Run) -> Run:
    """The run on the two-level softmax, which is faster."""
    if run.options["model"] == "ngram":
        return run
    options = run.options | {"softmax": "hierarchical"}
    return replace(run, name=f"{run.name}-hierarchical", options=options, published=None)


def on_a_quarter(name: str, options: dict[str, Any]) -> Run:
    """These study the rest of the tuned recipe, without its tying penalty."""
    return Run(name, options | {"max_vocab": 3500, "tying": 0.0}, train_words=220_000)


def quarter(epochs: int, *without: str) -> Run:
    """The tuned recipe on a quarter of the Penn Treebank, at half of char-small's width."""
    options = TUNED | {"epochs": epochs, "lr": 0.01}
    options |= {"filters": (12, 24, 38, 50, 62, 70), "hidden_size": 144}
    rates = zip(DROPOUTS, (0.25, 0.2, 0.05, 0.25), strict=True)  # all four, to see what each does
    options |= {name: round(rate * (epochs / 25) ** 0.5, 2) for name, rate in rates}
    options |= {name: INGREDIENTS[name] for name in without}
    missing = "dropouts" if without == DROPOUTS else "".join(without).replace("_", "-")
    name = f"quarter-{epochs}-no-{missing}" if missing else f"quarter-{epochs}"
    return on_a_quarter(name, options)


def quarter_large(name: str, rates: tuple[float, ...], weight_decay: float, **more: Any) -> Run:
    """The same task at half of char-large's width."""
    options = {"model": "char-large", "recipe": "tuned", "lr": 0.006, "weight_decay": weight_decay}
    options |= {"filters": (24, 50, 74, 100, 100, 100, 100), "hidden_size": 320}
    options |= dict(zip(DROPOUTS, rates, strict=True))
    return on_a_quarter(f"quarter-large-{name}", options | more)


def tuned_large(name: str, rates: tuple[float, ...], **more: Any) -> Run:
    options: dict[str, Any] = dict(zip(DROPOUTS, rates, strict=True))
    return ptb("char-large", f"tuned-{name}", recipe="tuned", **options, **more)


def grid_cell(model: str, millions: int, thousands: int) -> Run:
    # One batch size and softmax for all cells, so that only the two sizes differ.
    options = {"model": model, "min_count": 1, "max_vocab": 1000 * thousands}
    options |= {"batch_size": 100, "softmax": "hierarchical"}
    name = f"de-{millions}m-{thousands}k-{model}"
    return Run(name, options, corpus="de-10m", train_words=millions * 1_000_000)


CHAR_SMALL = ptb("char-small", published=92.3)
CHAR_LARGE = ptb("char-large", published=78.9)
TUNED: dict[str, Any] = {"model": "char-small", "recipe": "tuned"}
TUNED_8 = TUNED | {"epochs": 8}
MLP: dict[str, Any] = {"highway_layers": 0, "mlp_layers": 1, "head_start": False}  # as in the paper

DROPOUTS = ("dropout", "input_dropout", "word_dropout", "weight_dropout")
FOUR_RATES = (0.4, 0.32, 0.08, 0.4)
QUARTER_LARGE = quarter_large("four-dropouts", FOUR_RATES, weight_decay=0.2)
INGREDIENTS: dict[str, Any] = {  # and the values that turn them off
    "activation_penalty": 0.0,
    "weight_decay": 0.0,
    "outer_decay_factor": 1.0,
    "shuffle": False,
    "head_start": False,
    "spell_rare": False,
    "average": 0.0,
    **dict.fromkeys(DROPOUTS, 0.0),
}

TABLES: dict[str, list[Run]] = {
    "ptb": [CHAR_SMALL, ptb("word-small", published=97.6), CHAR_LARGE],
    "baselines": [
        ptb("ngram", published=141.2),
        ptb("window", published=140.2),
        ptb("rnn", published=124.7),
        Run("ptb-rnn-mixed", published=105.7, mixes=("ptb-rnn", "ptb-ngram")),
    ],
    "highway": [
        ptb("char-small", "highway0", 100.3, highway_layers=0),
        CHAR_SMALL,
        ptb("char-small", "highway2", 90.1, highway_layers=2),
        ptb("char-small", "mlp", 111.2, **MLP),
    ],
    "czech": [hierarchical(run) for run in language("cs")],
    "clusters": [
        CHAR_SMALL,
        hierarchical(CHAR_SMALL),  # by usage
        *(
            ptb("char-small", method, softmax="hierarchical", clustering=method)
            for method in ("counts", "random")
        ),
    ],
    "tuned": [
        Run("ptb-char-small-tuned-8", TUNED_8),
        ptb("char-small", "tuned", recipe="tuned"),
        hierarchical(Run("cs-char-small-tuned-8", TUNED_8, corpus="cs")),
        hierarchical(Run("cs-char-small-tuned", TUNED, corpus="cs")),
        ptb("char-large", "tuned", recipe="tuned"),
        ptb("char-small", "tuned-untied", recipe="tuned", tying=0.0),
        tuned_large("four-dropouts", (0.5, 0.1, 0.05, 0.2), weight_decay=0.3),
        tuned_large("untied", FOUR_RATES, weight_decay=0.2, tying=0.0),
    ],
    "ingredients": [quarter(12, *names) for names in [(), *zip(INGREDIENTS)]],
    "dropouts": [quarter(25, *names) for names in [(), *zip(DROPOUTS), DROPOUTS]],
    "large-dropouts": [
        quarter_large("one-dropout", (0.6, 0.0, 0.0, 0.0), weight_decay=0.3),
        QUARTER_LARGE,
    ],
    "large-decay": [
        QUARTER_LARGE,
        *(quarter_large(f"decay-{decay}", FOUR_RATES, decay) for decay in (0.4, 0.8)),
    ],
    "large-short": [
        quarter_large(f"10-{name}-{decay}", rates, decay, epochs=10)
        for name, rates in [("shrunk", (0.25, 0.2, 0.05, 0.25)), ("whole", FOUR_RATES)]
        for decay in (0.4, 0.8)
    ],
    "large": [
        ptb("word-large", published=85.4),
        ptb("char-large", "highway0", 84.6, highway_layers=0),
        ptb("char-large", "highway1", 79.7, highway_layers=1),
        CHAR_LARGE,
        ptb("char-large", "mlp", 92.6, **MLP),
    ],
    "variants": [
        ptb("char-large", "highway3", highway_layers=3),
        ptb("word-large", "highway1", highway_layers=1),
        ptb("char-large", "conv2", conv_layers=2),
        ptb("char-large", "with-words", 81.0, encoder="char+word", word_dim=650),
    ],
    "languages": [run for name in ("cs", "de", "es", "fr", "ru", "ar") for run in language(name)],
    "grid": [
        grid_cell(model, millions, thousands)
        for millions in (1, 5, 10)
        for thousands in (10, 25, 50, 100)
        if (millions, thousands) != (1, 100)  # a million words have fewer types than that
        for model in ("word-small", "char-small")
    ],
}
