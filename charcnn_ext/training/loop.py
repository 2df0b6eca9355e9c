"""The training loop, for one process or several, on any device."""

import contextlib
import math
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models import saved
from charcnn_ext.models.neural import LanguageModel
from charcnn_ext.text import Streams
from charcnn_ext.training.checkpoint import Checkpoint, Progress
from charcnn_ext.training.config import TrainConfig
from charcnn_ext.training.evaluation import Evaluation, perplexity
from charcnn_ext.training.optimizers import Average
from charcnn_ext.training.report import Reporter
from charcnn_ext.training.run import CHECKPOINT, Interrupted, Row, write_metrics
from charcnn_ext.training.step import Step
from charcnn_ext.training.world import World

# Reading the loss makes a GPU, or the other processes, wait, so they do it less often.
STEPS_BETWEEN_WAITS = 25


class Trainer:
    """Runs epochs of `step`, validates after each, and keeps the run's folder up to date."""

    def __init__(
        self,
        config: TrainConfig,
        model: LanguageModel,
        step: Step,
        valid: Streams,
        folder: Path,
        world: World,
        report: Reporter,
    ) -> None:
        self.options, self.run = config.optimization, config.run
        self.model, self.step = model, step
        self.evaluate = Evaluation(model, step.features, valid, world)
        self.folder, self.world, self.report = folder, world, report
        self.average = Average(model, self.options.average)
        self.progress = Progress()
        self.epoch_steps = len(step.streams)
        self.planned_steps = self.options.epochs * self.epoch_steps
        self.last_step = min(self.planned_steps, self.run.max_steps or self.planned_steps)
        self._signal = 0
        self._saved_at = time.perf_counter()
        self._reseed()

    def fit(self) -> list[Row]:
        """Train up to the last step and return the rows of the metrics."""
        progress = self.progress
        self.world.on_first(lambda: write_metrics(self.folder, progress.rows))
        with self._catching_signals():
            while progress.step < self.last_step or progress.batch:
                self._train_batches()
                row = self._validate()
                if progress.batch < self.epoch_steps:
                    # Cut short by --max-steps. A resumed run finishes the epoch and its row.
                    self._save()
                    return [*progress.rows, row]
                self._end_epoch(row)
                self._save()
        return progress.rows

    def learning_rate(self) -> float:
        options, step = self.options, self.progress.step
        rate = options.lr * min(1.0, (step + 1) / (options.warmup_steps + 1))
        if options.schedule == "linear":
            return rate * max(0.0, 1 - step / self.planned_steps)
        return rate * self.progress.lr_factor

    def _train_batches(self) -> None:
        """Train to the epoch's end or the last step."""
        progress, world = self.progress, self.world
        if self.options.shuffle:
            self.step.feeder.shuffle((self.options.seed, progress.epoch))
        stride = 1 if world.size == 1 and world.device.type == "cpu" else STEPS_BETWEEN_WAITS
        while (left := min(self.epoch_steps - progress.batch, self.last_step - progress.step)) > 0:
            started = time.perf_counter()
            for _ in range(min(stride, left)):
                self.step(progress.batch, self.learning_rate())
                progress.batch += 1
                progress.step += 1
                self.average.update(progress.step)

            # All processes must stop or save at the same step, so they add up their reasons.
            save_is_due = started - self._saved_at >= self.run.save_every
            news = [self.step.loss_sum.item(), bool(self._signal), save_is_due]
            totals = world.sum(torch.tensor(news, dtype=torch.float64))
            loss, signalled, save_is_due = totals.tolist()
            self.step.loss_sum.zero_()
            progress.loss_sum += loss
            progress.train_seconds += time.perf_counter() - started

            row = self._row()
            self._check_finite(row["train_ppl"])
            wait = (self.last_step - progress.step) * progress.train_seconds / progress.batch
            self.report.batch(progress.epoch, progress.batch, self.epoch_steps, row, wait)
            if signalled or save_is_due:
                self._save()
            if signalled:
                self.report.say(
                    f"saved at step {progress.step}; continue with: "
                    f"charcnn train --resume --out {shlex.quote(str(self.folder))}"
                )
                raise Interrupted(self._signal or signal.SIGTERM)

    def _row(self) -> Row:
        progress = self.progress
        tokens = self.step.streams.tokens_before(progress.batch)
        return {
            "epoch": progress.epoch,
            "step": progress.step,
            "train_ppl": perplexity(progress.loss_sum, tokens),
            "tokens_per_s": tokens / progress.train_seconds,
            "lr": self.learning_rate(),
            "seconds": progress.seconds + time.perf_counter() - self._saved_at,
        }

    def _validate(self) -> Row:
        """Measure the model, and save it if it is the best so far."""
        progress = self.progress
        with self.average.applied():
            valid_ppl, start = self.evaluate()
            self._check_finite(valid_ppl)
            is_best = progress.best_ppl is None or valid_ppl < progress.best_ppl
            if is_best:
                progress.best_ppl = valid_ppl
                self._save_model(start)
        row = self._row() | {"valid_ppl": valid_ppl}
        self.report.epoch(row, is_best)
        return row

    def _end_epoch(self, row: Row) -> None:
        progress, options = self.progress, self.options
        if progress.epoch >= 3:
            improvement = progress.rows[-1]["valid_ppl"] - row["valid_ppl"]
            if improvement <= options.min_improvement:
                progress.lr_factor *= options.lr_decay
        progress.rows.append(row)
        progress.epoch += 1
        progress.batch, progress.loss_sum, progress.train_seconds = 0, 0.0, 0.0
        for part in self.step.state:
            part.zero_()

    def _check_finite(self, ppl: float) -> None:
        if not math.isfinite(ppl):
            kept = f"; the best model so far is in {self.folder}"
            raise CharCNNError(
                f"training diverged by step {self.progress.step}, where the loss or perplexity is "
                f"not finite: try a lower --lr or --clip{', or --precision fp32' * self.step.bf16}"
                f"{kept if self.progress.best_ppl else ''}"
            )

    def _save_model(self, start: Tensor) -> None:
        self.model.start.copy_(start)
        self.world.on_first(lambda: saved.save_weights(self.folder, self.model))

    def _save(self) -> None:
        """Write the checkpoint, then the metrics, which a resumed run rewrites from it.

        The best model is written before both, so a crash in between only repeats that write.
        """
        progress, now = self.progress, time.perf_counter()
        progress.seconds += now - self._saved_at
        self._saved_at = now
        own = torch.stack(self.step.state).cpu(), torch.get_rng_state()
        states, generators = zip(*self.world.gather(own), strict=True)
        state = torch.cat(states, dim=2)
        if progress.best_ppl is None:  # nothing is validated yet, but there should be a model
            with self.average.applied():
                self._save_model(state.mean(2))
        tensors = self._named_tensors() | {"state": state, "generators": torch.stack(generators)}
        self.world.on_first(lambda: Checkpoint(progress, tensors).save(self.folder))
        self.world.on_first(lambda: write_metrics(self.folder, progress.rows))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.progress, rank = checkpoint.progress, self.world.rank
        self._reseed()
        with saved.reading(self.folder / CHECKPOINT):
            self.model.load_state_dict(checkpoint.group("model"))
            for name, tensor in self._named_tensors().items():
                tensor.copy_(checkpoint.tensors[name])
            state = checkpoint.tensors["state"].chunk(self.world.size, dim=2)[rank]
            for part, stored in zip(self.step.state, state, strict=True):
                part.copy_(stored)
            if len(generators := checkpoint.tensors["generators"]) == self.world.size:
                torch.set_rng_state(generators[rank].clone())

    def _named_tensors(self) -> dict[str, Tensor]:
        groups = {
            "model": self.model.state_dict(),
            "optimizer": self.step.optimizer.tensors,
            "average": self.average.tensors,
        }
        return {f"{g}.{name}": x for g, tensors in groups.items() for name, x in tensors.items()}

    def _reseed(self) -> None:
        """Give each process its own dropout masks, and new ones when it resumes on a GPU."""
        torch.manual_seed(hash((self.options.seed, self.world.rank, self.progress.step)))

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Note Ctrl-C and SIGTERM, to act on them between two steps."""

        def note(number: int, _frame: object) -> None:
            self._signal = number

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, note))
            yield
