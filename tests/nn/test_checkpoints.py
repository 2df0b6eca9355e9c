import json

import h5py
import numpy as np
import originals
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from charcnn_ext import FusedCharCNN, FusedHighway, char_ids
from charcnn_ext.errors import CharCNNError


def test_elmo_reproduces_allennlps_embeddings(test_data):
    folder = test_data / "elmo"
    encoder = FusedCharCNN.from_elmo(folder / "options.json", folder / "lm_weights.hdf5")
    words = (folder / "vocab_test.txt").read_text(encoding="utf-8").split()
    with h5py.File(folder / "elmo_token_embeddings.hdf5") as file:
        expected = torch.from_numpy(file["embedding"][...])
    assert_close(encoder(char_ids(words, "elmo")), expected, rtol=1e-5, atol=1e-6)


def write_elmo(folder, highway_layers=1, projection=True):
    """Files in ELMo's layout, and the arrays in them."""
    shapes = {"char_embed": (261, 4)}
    for i, (width, count) in enumerate([(1, 2), (3, 4)]):
        shapes |= {f"CNN/W_cnn_{i}": (1, width, 4, count), f"CNN/b_cnn_{i}": (count,)}
    for j in range(highway_layers):
        for half in ("transform", "carry"):
            shapes |= {f"CNN_high_{j}/W_{half}": (6, 6), f"CNN_high_{j}/b_{half}": (6,)}
    if projection:
        shapes |= {"CNN_proj/W_proj": (6, 5), "CNN_proj/b_proj": (5,)}
    arrays = {name: torch.randn(shape) / 2 for name, shape in shapes.items()}
    with h5py.File(folder / "weights.hdf5", "w") as file:
        file.update({name: np.asarray(array.tolist(), "float32") for name, array in arrays.items()})
    cnn = {"activation": "tanh", "filters": [[1, 2], [3, 4]], "n_characters": 261}
    options = {
        "char_cnn": cnn | ({"n_highway": highway_layers} if highway_layers else {}),
        "lstm": {"projection_dim": 5 if projection else 6},
    }
    (folder / "options.json").write_text(json.dumps(options), encoding="utf-8-sig")
    return options, arrays


@pytest.mark.parametrize(("highway_layers", "projection"), [(2, True), (0, True), (1, False)])
def test_elmo_layout(tmp_path, highway_layers, projection):
    options, arrays = write_elmo(tmp_path, highway_layers, projection)
    ids = char_ids(originals.SENTENCES, "elmo")

    def affine(x, group, name):
        return x @ arrays[f"{group}/W_{name}"] + arrays[f"{group}/b_{name}"]

    chars = arrays["char_embed"][ids - 1] * (ids > 0).unsqueeze(-1)
    pooled = []
    for i, width in enumerate([1, 3]):
        windows = torch.einsum(
            "btpdw,wdn->btpn", chars.unfold(2, width, 1), arrays[f"CNN/W_cnn_{i}"][0]
        )
        pooled.append((windows + arrays[f"CNN/b_cnn_{i}"]).amax(2).tanh())
    x = torch.cat(pooled, -1)
    for group in [f"CNN_high_{j}" for j in range(highway_layers)]:
        x = torch.lerp(x, affine(x, group, "transform").relu(), affine(x, group, "carry").sigmoid())
    expected = affine(x, "CNN_proj", "proj") if projection else x

    for given in (options, tmp_path / "options.json", str(tmp_path / "options.json")):
        encoder = FusedCharCNN.from_elmo(given, tmp_path / "weights.hdf5")
        assert_close(encoder(ids), expected)
    assert encoder.embedding.padding_idx is None
    assert all(p.requires_grad and p.is_contiguous() for p in encoder.parameters())


def test_bad_elmo_files(tmp_path):
    options, _ = write_elmo(tmp_path)
    json_file, weights, cut = (tmp_path / name for name in ("options.json", "weights.hdf5", "cut"))
    cut.write_bytes(weights.read_bytes()[:3000])
    cases = [
        (weights, json_file, "weights.hdf5: expected ELMo's JSON options"),
        ({"lstm": {}}, weights, "char_cnn"),
        (json_file, json_file, "options.json: expected ELMo's HDF5 weights"),
        (json_file, cut, "cut: expected ELMo's HDF5 weights"),
        (options | {"lstm": {"projection_dim": 512}}, weights, "projection_dim 512, the file 5"),
        ({"char_cnn": options["char_cnn"] | {"n_highway": 2}}, weights, "n_highway 2, the file 1"),
        ({"char_cnn": options["char_cnn"] | {"filters": [[1, 6]]}}, weights, "give filters"),
    ]
    for *files, message in cases:
        with pytest.raises(CharCNNError, match=message):
            FusedCharCNN.from_elmo(*files)
    with pytest.raises(FileNotFoundError):
        FusedCharCNN.from_elmo(json_file, tmp_path / "absent")


@pytest.mark.parametrize("gate", ["carry", "transform"])
@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        (originals.Elmo, (262, 16), {"highway_layers": 2}),
        (originals.CnnEncoder, (40, 6), {"mask_padding": True}),
    ],
)
def test_old_checkpoint_loads_into_the_swapped_model(kind, sizes, options, gate):
    old = nn.ModuleDict({"chars": kind(), "_projection": nn.Linear(8, 2)})
    fused = FusedCharCNN(
        *sizes, originals.FILTERS, activation="relu", gate=gate, output_dim=8, **options
    )
    checkpoint = old.state_dict()
    nn.ModuleDict({"chars": fused, "_projection": nn.Linear(8, 2)}).load_state_dict(checkpoint)
    ids = old.chars.ids()
    assert_close(fused(ids), old.chars(ids))
    assert_close(checkpoint, old.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("gate", ["carry", "transform"])
def test_allennlp_highway_loads(gate):
    original, fused = originals.AllenHighway(6), FusedHighway(6, 2, gate=gate)
    fused.load_state_dict(original.state_dict())
    x = torch.randn(5, 6)
    assert_close(fused(x), original(x))


def test_encoder_inside_a_checkpoint():
    original = originals.Elmo()
    state = original.state_dict(prefix="bert.words.") | {"bert.words_norm.weight": torch.ones(3)}
    ids = original.ids()
    for prefix in ("bert.words", "bert.words."):
        assert_close(FusedCharCNN.from_allennlp(state, prefix)(ids), original(ids))
    with pytest.raises(CharCNNError, match=r"as prefix: \['bert.words.'\]"):
        FusedCharCNN.from_allennlp(state)


def test_checkpoint_with_more_or_less_is_refused():
    state = originals.Elmo().state_dict()
    with pytest.raises(RuntimeError, match=r"_layer_norm\.gamma"):
        FusedCharCNN.from_allennlp(state | {"_layer_norm.gamma": torch.ones(8)})
    del state["char_conv_1.bias"]
    with pytest.raises(RuntimeError, match=r"convs\.1\.bias"):
        FusedCharCNN.from_allennlp(state)
