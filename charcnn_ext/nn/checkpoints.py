"""Other projects' saved encoders: AllenNLP's and CharacterBERT's state dicts, and ELMo's files."""

import json
import re
from collections.abc import Mapping
from itertools import count, takewhile
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.errors import CharCNNError, require

File = str | PathLike[str]

# The starts of their keys, and ours. "_encoder._module." is AllenNLP's TokenCharactersEncoder.
# FusedHighway renames what follows "highway.".
_NAMES = {
    r"_char_embedding_weights$|_embedding\._module\.weight$": "embedding.weight",
    r"(_encoder\._module\.)?(char_conv|conv_layer)_(?=\d+\.)": "convs.",
    r"(_encoder\._module\.)?_highways\.": "highway.",
    r"(_encoder\._module\.)?(_projection|projection_layer)\.": "projection.",
}


def rename_encoder_keys(state: dict[str, Any], prefix: str) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        for theirs, ours in _NAMES.items():
            if match := re.match(theirs, key[len(prefix) :]):
                state[prefix + ours + match.string[match.end() :]] = state.pop(key)


def rename_highway_keys(state: dict[str, Any], prefix: str, gate: str) -> None:
    """AllenNLP's `_layers` have carry gates."""
    theirs = prefix + "_layers."
    for key in [key for key in state if key.startswith(theirs)]:
        tensor = state.pop(key)
        ours = prefix + "layers." + key.removeprefix(theirs)
        state[ours] = tensor if gate == "carry" else other_gate(tensor)


def other_gate(tensor: Tensor) -> Tensor:
    """A highway layer's weight or bias for the other kind of gate: sigmoid(-z) = 1 - sigmoid(z)."""
    half = len(tensor) // 2
    return torch.cat([tensor[:half], -tensor[half:]])


def read_allennlp(
    state_dict: Mapping[str, Tensor], prefix: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The encoder under `prefix`: its state under our keys, and the conventions it follows."""
    prefix += "." if prefix and not prefix.endswith(".") else ""
    state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    embeddings = ("_char_embedding_weights", "_embedding._module.weight")
    if state.keys().isdisjoint(embeddings):
        found = [k.removesuffix(end) for k in state_dict for end in embeddings if k.endswith(end)]
        raise CharCNNError(
            f"expected the key {' or '.join(prefix + name for name in embeddings)}; "
            + (f"pass one of these as prefix: {found}" if found else "no key ends like that")
        )
    masked = "_encoder._module.conv_layer_0.weight" in state
    rename_encoder_keys(state, "")
    rename_highway_keys(state, "highway.", "carry")
    return state, {"gate": "carry", "mask_padding": masked, "padding_idx": 0 if masked else None}


def sizes_of(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The arguments of FusedCharCNN that its state shows."""
    num_chars, char_dim = state["embedding.weight"].shape
    convs = [state[key] for key in _numbered("convs.{}.weight", state)]
    projection = state.get("projection.weight")
    return {
        "num_chars": num_chars,
        "char_dim": char_dim,
        "filters": [(weight.shape[-1], weight.shape[0]) for weight in convs],
        "highway_layers": len(_numbered("highway.layers.{}.weight", state)),
        "output_dim": None if projection is None else len(projection),
    }


def _numbered(pattern: str, names: Any) -> list[str]:
    return list(takewhile(names.__contains__, map(pattern.format, count())))


def read_elmo(options: File | Mapping[str, Any], weights: File) -> tuple[dict[str, Tensor], str]:
    """The encoder's state under our keys, with carry gates as in AllenNLP, and its activation."""
    try:
        given = options if isinstance(options, Mapping) else json.loads(Path(options).read_bytes())
        cnn = given["char_cnn"]
        activation, filters = cnn["activation"], [tuple(pair) for pair in cnn["filters"]]
        features = sum(number for _, number in filters)
        output_dim = given.get("lstm", {}).get("projection_dim")
    except (ValueError, KeyError, TypeError) as error:
        source = "options" if isinstance(options, Mapping) else options
        raise CharCNNError(
            f"{source}: expected ELMo's JSON options, with char_cnn's activation and filters "
            f"({type(error).__name__}: {error})"
        ) from error

    state = _read_elmo_weights(weights)
    sizes = sizes_of(state)
    pairs = {
        "filters": (filters, sizes["filters"]),
        "n_highway": (cnn.get("n_highway") or 0, sizes["highway_layers"]),
        "projection_dim": (output_dim, output_dim and (sizes["output_dim"] or features)),
    }
    for name, (expected, received) in pairs.items():
        if expected != received:
            raise CharCNNError(
                f"{weights}: the options give {name} {expected}, the file {received}"
            )
    return state, activation


def _read_elmo_weights(path: File) -> dict[str, Tensor]:
    h5py = require("h5py", "elmo")
    with Path(path).open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                return _elmo_state(file)
        except (OSError, KeyError) as error:
            raise CharCNNError(f"{path}: expected ELMo's HDF5 weights ({error})") from error


def _elmo_state(file: Any) -> dict[str, Tensor]:
    def read(name: str) -> Tensor:
        return torch.from_numpy(file[name][...].astype("float32"))

    state = {"embedding.weight": F.pad(read("char_embed"), (0, 0, 1, 0))}  # id 0 is not stored
    for i, name in enumerate(_numbered("CNN/W_cnn_{}", file)):
        state[f"convs.{i}.weight"] = read(name)[0].permute(2, 1, 0)
        state[f"convs.{i}.bias"] = read(f"CNN/b_cnn_{i}")
    for j, group in enumerate(_numbered("CNN_high_{}", file)):
        for kind, letter in (("weight", "W"), ("bias", "b")):
            # The file's "transform" is the hidden half, and its "carry" a transform gate.
            halves = [read(f"{group}/{letter}_{half}").t() for half in ("transform", "carry")]
            state[f"highway.layers.{j}.{kind}"] = other_gate(torch.cat(halves))
    if "CNN_proj" in file:
        state["projection.weight"] = read("CNN_proj/W_proj").t()
        state["projection.bias"] = read("CNN_proj/b_proj")
    return state
