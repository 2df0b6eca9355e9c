"""Every option of a training run. Each field is a flag, and its docstring the flag's help."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from charcnn_ext.errors import CharCNNError, check_range
from charcnn_ext.models.config import Dropouts, ModelConfig
from charcnn_ext.models.ngram import NgramConfig
from charcnn_ext.text import TextOptions

Preset = Literal[
    "char-small",
    "char-large",
    "word-small",
    "word-large",
    "morph-small",
    "morph-large",
    "window",
    "rnn",
    "ngram",
]
Recipe = Literal["paper", "tuned"]


@dataclass(frozen=True)
class DataConfig:
    """The text to train on."""

    data: str = "ptb"
    """ptb, a folder with train.txt, valid.txt and test.txt, or one file to split."""
    encoding: str = "utf-8"
    """The files' encoding."""
    min_count: int | None = None
    """Words seen less often become <unk>. None is 2, or 1 for a text that contains <unk>."""
    max_vocab: int | None = None
    """Keep only this many words, <unk> and </s> included."""

    def __post_init__(self) -> None:
        check_range(self, "min_count", 1)
        check_range(self, "max_vocab", 3)


@dataclass(frozen=True)
class Optimization:
    """How a neural model is fitted."""

    epochs: int = 25
    """Passes over the training text."""
    batch_size: int | None = None
    """Parallel streams, over all processes. None is 20, or 100 from 5M training tokens."""
    bptt: int = 35
    """Steps in a batch, and so how far back gradients flow."""
    shuffle: bool = False
    """Read the text in a new order each epoch, in passages of 20 lines."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """Both see the loss summed over a batch's steps and averaged over its streams."""
    lr: float = 1.0
    """The highest learning rate."""
    schedule: Literal["plateau", "linear"] = "plateau"
    """plateau cuts the rate when validation stalls; linear takes it to zero by the last epoch."""
    lr_decay: float = 0.5
    """plateau: the factor of each cut."""
    min_improvement: float = 1.0
    """plateau: from epoch 3, cut when validation perplexity falls by this much or less."""
    warmup_steps: int = 0
    """Steps over which the rate first rises from zero."""
    weight_decay: float = 0.0
    """adamw: each step shrinks the matrices by this times the rate."""
    outer_decay_factor: float = 1.0
    """adamw: embeddings, convolutions and the output layer get this share of the weight decay."""
    clip: float = 5.0
    """Largest L2 norm of the whole gradient."""
    average: float = 0.0
    """Validate and save the weights averaged over about this share of the steps so far."""
    init_scale: float = 0.05
    """Parameters start uniform between minus and plus this."""
    head_start: bool = False
    """Start the output's biases at the words' log-frequencies, and characters in U[-1, 1]."""
    clustering: Literal["usage", "counts", "random"] = "usage"
    """How the hierarchical softmax groups words."""
    seed: int = 0
    """Seed of the initial weights, the clusters, dropout and shuffling."""

    def __post_init__(self) -> None:
        check_range(self, "epochs batch_size bptt", 1, 2**31)
        check_range(self, "lr clip init_scale lr_decay", 1e-12, 1e12)
        check_range(self, "warmup_steps weight_decay outer_decay_factor min_improvement", 0)
        check_range(self, "average", 0, 1)
        check_range(self, "seed", 0, 2**32)
        if self.weight_decay and self.optimizer == "sgd":
            raise CharCNNError("--optimizer sgd needs --weight-decay 0")


@dataclass(frozen=True)
class RunConfig:
    """Where and how the run takes place. These may differ when it is resumed."""

    out: str | None = None
    """The run's folder. None makes a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, with its options as the defaults."""
    init_from: str | None = None
    """Fine-tune this trained model, keeping its architecture and vocabulary."""
    max_steps: int | None = None
    """Stop after this many steps in all, then validate and test."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of training's matrix products; auto is bf16 where the hardware has it."""
    backend: Literal["fused", "reference"] = "fused"
    """reference trains the same model in plain PyTorch."""
    save_every: float = 300.0
    """Seconds between saves within an epoch."""
    tensorboard: bool = False
    """Also write TensorBoard logs into the run's folder."""
    json: bool = False
    """Print the result as JSON."""

    def __post_init__(self) -> None:
        check_range(self, "max_steps", 1)
        check_range(self, "save_every", 0)
        if self.resume and not self.out:
            raise CharCNNError("--resume needs the run's folder in --out")


@dataclass(frozen=True)
class TrainConfig:
    """Train a language model. The defaults shown are those of the flags given with --help."""

    model: Preset = "char-small"
    """The preset that sets the defaults of the other options."""
    recipe: Recipe = "paper"
    """paper is that of Kim et al. (2016); tuned reaches a lower perplexity, and sooner."""
    corpus: DataConfig = field(default_factory=DataConfig)
    run: RunConfig = field(default_factory=RunConfig)
    text: TextOptions = field(default_factory=TextOptions)
    network: ModelConfig = field(default_factory=ModelConfig)
    optimization: Optimization = field(default_factory=Optimization)
    dropouts: Dropouts = field(default_factory=Dropouts)
    ngram: NgramConfig = field(default_factory=NgramConfig)

    def __post_init__(self) -> None:
        if self.model != "ngram" and self.ngram != NgramConfig():
            raise CharCNNError("--order, --smoothing and --delta need --model ngram")

    def flat(self) -> dict[str, Any]:
        """Every option by its own name, without the groups."""
        options: dict[str, Any] = {}
        for name, value in dataclasses.asdict(self).items():
            options |= value if isinstance(value, dict) else {name: value}
        return options


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """The flags of `old` that have another value in `new`, in words; empty if there are none."""
    return "; ".join(
        f"--{name.replace('_', '-')} was {value}, now {new[name]}"
        for name, value in old.items()
        if value != new[name]
    )
