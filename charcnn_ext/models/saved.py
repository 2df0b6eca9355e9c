"""The saved model: a folder of JSON and safetensors, described in docs/format.md.

Nothing in it is executed. The description never changes during a run and the weights are replaced
in one rename, so the folder holds a whole model at every moment after its first save.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import typing
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import safetensors
import safetensors.numpy

from charcnn_ext.errors import CharCNNError
from charcnn_ext.models.config import ModelConfig
from charcnn_ext.models.lexicon import Lexicon
from charcnn_ext.models.morphology import Segmenter
from charcnn_ext.models.ngram import NgramConfig, NgramModel
from charcnn_ext.text import EOS_ID, Alphabet, TextOptions, Vocabulary

if TYPE_CHECKING:
    from charcnn_ext.models.neural import LanguageModel

FORMAT_VERSION = 1
CONFIG, VOCABULARY, WEIGHTS = "config.json", "vocabulary.json", "model.safetensors"


@contextlib.contextmanager
def atomic_file(path: Path, *, sole_writer: bool = False) -> Iterator[BinaryIO]:
    """After a crash, a power cut or a full disk, `path` is the old file or the whole new one.

    A sole writer always uses one temporary name, so what a crash leaves there does not pile up.
    """
    partial = path.with_name(f".{path.name if sole_writer else uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise CharCNNError(
            f"cannot write {path}: {error.strerror}; any earlier save is whole"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """For a run's folder, which its trainer has locked."""
    with atomic_file(path, sole_writer=True) as file:
        file.write(data)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    text = json.dumps(value, ensure_ascii=False, indent=indent) + "\n"
    write_atomically(path, text.encode(errors="backslashreplace"))  # a path need not be Unicode


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Report whatever goes wrong in making sense of a saved file as damage to that file."""
    try:
        yield path
    except FileNotFoundError:
        raise CharCNNError(f"{path.parent} has no {path.name}, so it holds no model") from None
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RuntimeError,
        safetensors.SafetensorError,
    ) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise CharCNNError(f"{path} is damaged or incomplete: {cause[:300]}") from error


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file with a `format_version` that this release understands."""
    with reading(path):
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    if newer:
        raise CharCNNError(
            f"{path.parent} is in format {content['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}: upgrade charcnn_ext"
        )
    return content


def from_json[T](kind: type[T], values: dict[str, Any]) -> T:
    """The inverse of `dataclasses.asdict`, with each value checked against its annotation."""
    fields = {}
    for name, hint in typing.get_type_hints(kind).items():
        if name not in values:
            continue
        value, origin, choices = values[name], typing.get_origin(hint), typing.get_args(hint)
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            value, fits = from_json(hint, value), True
        elif origin is tuple:
            value = tuple(value)
            fits = all(isinstance(item, choices[0]) for item in value)
        elif origin is Literal:
            fits = value in choices
        else:
            fits = isinstance(value, hint) or (type(value) is int and isinstance(0.0, hint))
        if not fits:
            raise CharCNNError(f"{name} cannot be {value!r}")
        fields[name] = value
    if unknown := values.keys() - fields.keys():
        raise CharCNNError(f"unknown option {min(unknown)}")
    return kind(**fields)


def save_description(folder: Path, config: ModelConfig | NgramConfig, lexicon: Lexicon) -> None:
    vocabulary, alphabet, segmenter = lexicon.vocabulary, lexicon.alphabet, lexicon.segmenter
    words = {
        "words": vocabulary.words,
        "counts": vocabulary.counts.tolist(),
        "alphabet": alphabet and dataclasses.asdict(alphabet),
        "morphemes": segmenter and segmenter.segmentations,
    }
    write_json(folder / VOCABULARY, words, indent=None)
    description = {
        "format_version": FORMAT_VERSION,
        "kind": "neural" if isinstance(config, ModelConfig) else "ngram",
        "model": dataclasses.asdict(config),
        "text": dataclasses.asdict(lexicon.text),
    }
    write_json(folder / CONFIG, description)


def save_weights(folder: Path, model: LanguageModel | NgramModel) -> None:
    if isinstance(model, NgramModel):
        arrays = model.arrays()
    else:
        arrays = {name: x.cpu().contiguous().numpy() for name, x in model.saved_weights().items()}
    write_atomically(folder / WEIGHTS, safetensors.numpy.save(arrays))


def load_description(folder: Path) -> tuple[ModelConfig | NgramConfig, Lexicon]:
    if not folder.is_dir():
        raise CharCNNError(f"{folder} is not a model's folder")
    description = read_versioned(folder / CONFIG)
    with reading(folder / CONFIG):
        kind: Any = {"neural": ModelConfig, "ngram": NgramConfig}[description["kind"]]
        config = from_json(kind, description["model"])
        text = from_json(TextOptions, description["text"])
    with reading(folder / VOCABULARY) as path:
        words = json.loads(path.read_bytes())
        if set(map(type, words["words"])) != {str}:
            raise TypeError("a word is not a string")
        alphabet = segmenter = None
        if isinstance(config, ModelConfig) and config.reads_chars:
            alphabet = from_json(Alphabet, words["alphabet"])
        if isinstance(config, ModelConfig) and config.encoder == "morph":
            segmenter = Segmenter(words["morphemes"])
        vocabulary = Vocabulary(words["words"], words["counts"])
    return config, Lexicon(text, vocabulary, alphabet, segmenter)


def load_model(folder: str | Path) -> tuple[LanguageModel | NgramModel, Lexicon]:
    """The folder's model, on the CPU and ready to evaluate. An n-gram model needs no torch."""
    folder = Path(folder).expanduser()
    config, lexicon = load_description(folder)
    with reading(folder / WEIGHTS) as path:
        arrays = safetensors.numpy.load_file(path)
        if isinstance(config, NgramConfig):
            return NgramModel.from_arrays(arrays, len(lexicon.vocabulary), EOS_ID), lexicon
        needed, stored = lexicon.count_parameters(config), sum(a.size for a in arrays.values())
        if needed > stored:
            raise ValueError(f"{CONFIG} describes {needed:,} parameters, but it has {stored:,}")

        import torch

        from charcnn_ext.models.neural import LanguageModel
        from charcnn_ext.ops.dispatch import on_cpu_by_default

        weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
        with torch.random.fork_rng(devices=[]), on_cpu_by_default():
            model = LanguageModel(config, lexicon, clusters=weights.get("output.clusters"))
        model.float().load_state_dict(weights)  # whatever torch's default dtype
    return model.eval(), lexicon
