"""Progress on standard error and in TensorBoard."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from charcnn_ext.training.run import Row

SECONDS_BETWEEN_LINES = 30


class Reporter:
    """A bar on a terminal, plain lines elsewhere; silent unless `enabled`."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self._bar: tqdm | None = None
        self._board: Any = None
        self._last_line = time.monotonic()

    def open_tensorboard(self, folder: Path, step: int) -> None:
        """Start logging, and hide what an interrupted run logged after `step`."""
        from torch.utils.tensorboard import SummaryWriter

        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def say(self, line: str) -> None:
        self._close_bar()
        if self.enabled:
            # A closed terminal or a full log must not cost the run.
            with contextlib.suppress(OSError):
                print(line, file=sys.stderr, flush=True)

    def batch(self, epoch: int, done: int, total: int, row: Row, seconds_left: float) -> None:
        """Show the epoch so far; `seconds_left` is for the whole run."""
        if not self.enabled:
            return
        status = (
            f"{row['tokens_per_s']:,.0f} tokens/s, perplexity {row['train_ppl']:.1f}, "
            f"{tqdm.format_interval(seconds_left)} left"
        )
        if sys.stderr.isatty():
            if self._bar is None:
                layout = "{desc} {bar} {n}/{total}{postfix}"
                self._bar = tqdm(
                    None, f"epoch {epoch}", total, False, bar_format=layout, dynamic_ncols=True
                )
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(done - self._bar.n)
        if time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._log(row)
            if self._bar is None:
                self.say(f"epoch {epoch}, batch {done}/{total}: {status}")

    def epoch(self, row: Row, is_best: bool) -> None:
        self.say(
            f"epoch {row['epoch']}, step {row['step']}: perplexity {row['train_ppl']:.2f} train, "
            f"{row['valid_ppl']:.2f} validation{' (best)' * is_best}, rate {row['lr']:.3g}, "
            f"{row['tokens_per_s']:,.0f} tokens/s"
        )
        self._last_line = time.monotonic()
        self._log(row)

    def close(self) -> None:
        self._close_bar()
        if self._board is not None:
            self._board.close()

    def _log(self, row: Row) -> None:
        if self._board is not None:
            for name in row.keys() & {"train_ppl", "valid_ppl", "lr", "tokens_per_s"}:
                self._board.add_scalar(name, row[name], row["step"])

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
