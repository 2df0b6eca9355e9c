"""Using a trained model: scoring, prediction, generation and analysis."""

from pathlib import Path

from charcnn_ext.errors import CharCNNError
from charcnn_ext.inference.model import Model, State
from charcnn_ext.inference.ngram import CountModel
from charcnn_ext.inference.results import Evaluation, Score
from charcnn_ext.models.ngram import NgramModel
from charcnn_ext.models.ngram.arpa import read_arpa
from charcnn_ext.models.saved import load_model
from charcnn_ext.text import TextOptions

__all__ = ["Evaluation", "Model", "Score", "State", "load"]


def load(path: str | Path, device: str = "cpu", *, warm_up: bool = True) -> Model:
    """Open a run's folder or an ARPA file. Only a neural model uses `device`, or imports torch.

    `warm_up` encodes the frequent words now, so that the first queries are as fast as later ones.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise CharCNNError(f"{path} does not exist: expected a run's folder or an ARPA file")
    if not path.is_dir():
        return CountModel(*read_arpa(path), TextOptions())
    model, lexicon = load_model(path)
    if isinstance(model, NgramModel):
        return CountModel(model, lexicon.vocabulary, lexicon.text)

    from charcnn_ext.inference.clustered import ClusteredModel
    from charcnn_ext.inference.neural import NeuralModel, check_device

    model = model.to(check_device(device)).requires_grad_(False)
    clustered = model.config.softmax == "hierarchical" and model.start.is_cpu
    neural = ClusteredModel(model) if clustered else NeuralModel(model)
    if warm_up:
        neural.warm_up()
    return neural
