"""A neural model's run, from its options to its test perplexity."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from charcnn_ext.errors import CharCNNError, require
from charcnn_ext.inference.neural import NeuralModel
from charcnn_ext.models import saved
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.ops import native, reference_backend, retain_freed_memory
from charcnn_ext.ops.dispatch import on_cpu_by_default, without_autocast
from charcnn_ext.text import Corpus, Streams
from charcnn_ext.training import design
from charcnn_ext.training.checkpoint import Checkpoint
from charcnn_ext.training.config import TrainConfig, differences
from charcnn_ext.training.data import read_corpus
from charcnn_ext.training.evaluation import perplexity
from charcnn_ext.training.loop import Trainer
from charcnn_ext.training.memory import check_memory
from charcnn_ext.training.optimizers import OPTIMIZERS
from charcnn_ext.training.report import Reporter
from charcnn_ext.training.run import CHECKPOINT, Result, claim_folder, record_options, write_metrics
from charcnn_ext.training.step import Step
from charcnn_ext.training.world import World, join_world

LARGE_CORPUS_TOKENS = 5_000_000


@dataclass
class Origin:
    """What the model is built from: a design, a model to fine-tune, or a checkpoint."""

    network: ModelConfig
    lexicon: Lexicon
    clusters: Tensor | None = None
    weights: dict[str, Tensor] | None = None
    checkpoint: Checkpoint | None = None


def train_neural(config: TrainConfig) -> Result | None:
    world = join_world(config.run.device)
    with contextlib.ExitStack() as stack:
        # Only the first process sees the run's folder, so the nodes need not share a disk.
        config = world.on_first(lambda: config)
        if config.run.tensorboard:
            require("tensorboard", "tensorboard")
        if config.run.backend == "reference":
            stack.enter_context(reference_backend())
        _set_aside_callers_settings(stack, world.device)
        retain_freed_memory()
        report = stack.enter_context(contextlib.closing(Reporter(world.rank == 0)))
        folder = world.on_first(lambda: stack.enter_context(claim_folder(config)))
        trainer, corpus = _prepare(config, folder, world, report)
        if config.run.tensorboard and world.rank == 0:
            report.open_tensorboard(folder, trainer.progress.step)
        rows = trainer.fit()
        if world.rank:
            return None

        model, progress = trainer.model, trainer.progress
        assert progress.best_ppl is not None
        report.say(f"best model: {folder}, validation perplexity {progress.best_ppl:.2f}")
        write_metrics(folder, rows)
        best = NeuralModel(_load_neural(folder).to(world.device))
        log_prob = best.stream_log_probs(corpus.types, corpus.test).sum()
        test_ppl = perplexity(-log_prob, len(corpus.test))
        write_metrics(folder, [*rows, {"test_ppl": test_ppl, "test_tokens": len(corpus.test)}])
    return Result(
        folder=str(folder),
        valid_ppl=progress.best_ppl,
        test_ppl=test_ppl,
        test_tokens=len(corpus.test),
        parameters=model.lexicon.count_parameters(model.config),
        seconds=progress.seconds,
        device=world.device.type,
        precision="bf16" if trainer.step.bf16 else "fp32",
    )


def _set_aside_callers_settings(stack: contextlib.ExitStack, device: torch.device) -> None:
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(without_autocast(device.type))
    stack.enter_context(on_cpu_by_default())
    # Or a random search would draw the same options after every run.
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    stack.enter_context(torch.random.fork_rng(devices=range(gpus)))


def _prepare(
    config: TrainConfig, folder: Path, world: World, report: Reporter
) -> tuple[Trainer, Corpus]:
    """Read the data and build the model; whatever can be refused is refused before any write."""
    options = config.optimization
    stored = world.on_first(lambda: _stored_origin(config, folder))
    corpus = read_corpus(config, stored.lexicon.vocabulary if stored else None, report)
    fingerprint, num_words = corpus.fingerprint(), len(corpus.vocabulary)
    if any(other != fingerprint for other in world.gather(fingerprint)):
        raise CharCNNError(f"{config.corpus.data} is not the same text on every node")
    batch_size = options.batch_size or (100 if len(corpus.train) >= LARGE_CORPUS_TOKENS else 20)
    if batch_size % world.size:
        raise CharCNNError(
            f"--batch-size {batch_size} must be a multiple of the {world.size} processes"
        )

    network = stored.network if stored else design.choose_softmax(config.network, num_words)
    tokens = max(batch_size, min(batch_size * options.bptt, len(corpus.train))) // world.size
    check_memory(network, network.count_parameters(num_words, 0, 0), options, tokens, world.device)
    torch.manual_seed(options.seed)
    origin = stored or world.on_first(lambda: _new_origin(config, network, corpus, report))
    model = _build_model(config, origin, world)
    world.on_first(lambda: record_options(folder, config, fingerprint))
    if origin.checkpoint is None:
        world.on_first(lambda: saved.save_description(folder, origin.network, origin.lexicon))

    def streams(ids: np.ndarray) -> Streams:
        shape = batch_size, options.bptt
        return Streams(ids, num_words, *shape, network.spell_rare, world.rank, world.size)

    inputs = corpus.types if network.spell_rare else corpus.vocabulary.words
    features = model.encoder.features(inputs).to(world.device)
    optimizer = OPTIMIZERS[options.optimizer](model, options)
    bf16 = _uses_bf16(config.run.precision, world.device)
    step = Step(model, features, streams(corpus.train), optimizer, bf16, world.size > 1)
    trainer = Trainer(config, model, step, streams(corpus.valid), folder, world, report)

    clusters = origin.network.num_clusters if network.softmax == "hierarchical" else None
    report.say(
        f"{config.model}: {origin.lexicon.count_parameters(origin.network):,} parameters, "
        f"{network.softmax} softmax{f' of {clusters} clusters' if clusters else ''}, "
        f"{config.recipe} recipe, batches of {batch_size} x {step.streams.steps}"
    )
    report.say(
        f"training in {folder} on {world.device.type}{f' x {world.size}' * (world.size > 1)}, "
        f"{'bf16' if bf16 else 'fp32'}, {config.run.backend} backend"
    )
    if origin.checkpoint:
        trainer.restore(origin.checkpoint)
        report.say(f"resuming after step {trainer.progress.step}")
    return trainer, corpus


def _stored_origin(config: TrainConfig, folder: Path) -> Origin | None:
    if (folder / CHECKPOINT).exists():
        network, lexicon = saved.load_description(folder)
        assert isinstance(network, ModelConfig)
        checkpoint = Checkpoint.load(folder)
        clusters = checkpoint.tensors.get("model.output.clusters")
        return Origin(network, lexicon, clusters, checkpoint=checkpoint)
    if not config.run.init_from:
        return None
    model = _load_neural(Path(config.run.init_from))
    fixed = dataclasses.asdict(model.config) | dataclasses.asdict(model.lexicon.text)
    if changed := differences(fixed, config.flat()):
        raise CharCNNError(f"--init-from keeps the model's architecture and reading: {changed}")
    weights = model.state_dict()
    return Origin(model.config, model.lexicon, weights.get("output.clusters"), weights)


def _new_origin(
    config: TrainConfig, network: ModelConfig, corpus: Corpus, report: Reporter
) -> Origin:
    clusters = None
    if network.softmax == "hierarchical":
        assert network.num_clusters
        method = config.optimization.clustering
        clusters = design.build_clusters(method, network.num_clusters, corpus)
        network = dataclasses.replace(network, num_clusters=int(clusters.max()) + 1)
    return Origin(network, design.build_lexicon(config, corpus, report), clusters)


def _build_model(config: TrainConfig, origin: Origin, world: World) -> LanguageModel:
    # Neither DDP nor AdamW takes sparse gradients. On a GPU, finding their rows would make it wait.
    sparse = (
        world.size == 1 and world.device.type == "cpu" and config.optimization.optimizer == "sgd"
    )
    model = LanguageModel(origin.network, origin.lexicon, config.dropouts, origin.clusters, sparse)
    if origin.weights:
        model.load_state_dict(model.state_dict() | origin.weights)
    else:
        torch.manual_seed(config.optimization.seed)
        model.initialize(config.optimization.init_scale)
        if config.optimization.head_start:
            model.give_head_start()
    return model.to(world.device)


def _load_neural(folder: Path) -> LanguageModel:
    model, _ = saved.load_model(folder)
    if not isinstance(model, LanguageModel):
        raise CharCNNError(f"{folder} holds an n-gram model, which cannot be fine-tuned")
    return model


def _uses_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return native.has_bf16()
