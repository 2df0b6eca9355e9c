"""A training penalty that stands in for weight tying, which needs an input embedding."""

import torch.nn.functional as F
from torch import Tensor

from charcnn_ext.text import UNK_ID


def tying_penalty(mapped: Tensor, rows: Tensor, index: Tensor, targets: Tensor) -> Tensor:
    """The mean cosine distance between each distinct word's `mapped` vector and its softmax row.

    A word's id is the target of the step before, so one that only begins the batch is left out.
    So are the two lowest ids, `</s>` and `<unk>`; the latter stands for many spellings.
    """
    ids = index.new_full((len(mapped),), UNK_ID)
    ids = ids.scatter_reduce(0, index[1:].flatten(), targets[:-1].flatten(), "amax")
    counted = (ids != UNK_ID).float()
    # The reference backend has a vector for each token, so a word's copies share its weight.
    copies = counted.new_zeros(len(rows)).scatter_add(0, ids, counted)
    weights = counted / copies.gather(0, ids).clamp(min=1)
    centred = F.embedding(ids, rows) - rows.detach().mean(0)
    distances = 1 - F.cosine_similarity(mapped.float(), centred, dim=1)
    return (distances * weights).sum() / weights.sum().clamp(min=1)
