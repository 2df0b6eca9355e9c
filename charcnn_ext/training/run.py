"""A run's folder: claiming it, its stored options and its metrics."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models import saved
from charcnn_ext.training.config import TrainConfig, differences

OPTIONS, CHECKPOINT, METRICS = "training.json", "resume.safetensors", "metrics.jsonl"
_LOCK = ".train.lock"
_RUN_FILES = (OPTIONS, CHECKPOINT, METRICS, saved.CONFIG, saved.VOCABULARY, saved.WEIGHTS)

Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """What a finished run reports. The perplexities are the best model's."""

    folder: str
    valid_ppl: float
    test_ppl: float
    test_tokens: int
    parameters: int
    seconds: float
    device: str = "cpu"
    precision: str = "fp32"


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which was saved first."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def stored_options(folder: Path) -> TrainConfig | None:
    path = folder.expanduser() / OPTIONS
    if not path.exists():
        return None
    content = saved.read_versioned(path)
    with saved.reading(path):
        return saved.from_json(TrainConfig, content["options"])


@contextlib.contextmanager
def claim_folder(config: TrainConfig) -> Iterator[Path]:
    """Lock the run's folder, after making sure that nothing of another run can be overwritten."""
    folder = Path(config.run.out).expanduser() if config.run.out else _new_folder(config.model)
    is_ours = not (config.run.out and folder.exists())
    folder.mkdir(parents=True, exist_ok=True)
    # The kernel releases the lock however the process ends, so none is ever stale.
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CharCNNError(f"another process is training in {folder}") from None
        try:
            _check_reuse(folder, config)
            yield folder
        finally:
            if not (folder / OPTIONS).exists():  # refused before it began: leave no trace
                (folder / _LOCK).unlink(missing_ok=True)
                if is_ours:
                    with contextlib.suppress(OSError):
                        folder.rmdir()


def record_options(folder: Path, config: TrainConfig, fingerprint: dict[str, str]) -> None:
    """Store the options and the data's fingerprint, which must match any stored before."""
    path = folder / OPTIONS
    if path.exists():
        with saved.reading(path):
            old = json.loads(path.read_bytes())["data"]
            changed = [part for part in fingerprint if fingerprint[part] != old[part]]
        if changed:
            part = changed[0]
            raise CharCNNError(
                f"cannot resume {folder} on other data: the {part} was {old[part]}, now "
                f"{fingerprint[part]}; to fine-tune its model, use --init-from"
            )
    options = dataclasses.asdict(config)
    for group, name in (("corpus", "data"), ("run", "init_from")):
        if options[group][name] not in (None, "ptb"):  # a run can be resumed from any directory
            options[group][name] = os.path.abspath(Path(options[group][name]).expanduser())  # noqa: PTH100
    content = {"format_version": saved.FORMAT_VERSION, "options": options, "data": fingerprint}
    saved.write_json(path, content)


def write_metrics(folder: Path, rows: Sequence[Row]) -> None:
    """Replace the whole file, so that no crash can tear or repeat a row."""
    saved.write_atomically(folder / METRICS, "".join(json.dumps(r) + "\n" for r in rows).encode())


def _new_folder(model: str) -> Path:
    stem = f"{model}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
            break
        if not folder.parent.is_dir():
            raise CharCNNError("runs is not a folder: give the run's folder in --out")
    return folder


def _check_reuse(folder: Path, config: TrainConfig) -> None:
    if not any((folder / name).exists() for name in _RUN_FILES):
        return
    if not config.run.resume:
        raise CharCNNError(
            f"{folder} already holds a run: continue it with --resume, or choose another --out"
        )
    stored = stored_options(folder)
    if stored is None:
        raise CharCNNError(f"cannot resume {folder}, which has no {OPTIONS}; use --init-from")
    free = {"epochs", "data", "encoding", *dataclasses.asdict(config.run)}
    fixed = {name: value for name, value in stored.flat().items() if name not in free}
    if changed := differences(fixed, config.flat()):
        raise CharCNNError(f"cannot resume {folder} with other options: {changed}")
