"""What the two softmaxes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from charcnn_ext.nn.altered import refresh_weights
from charcnn_ext.ops.checks import check_at_least, check_features, check_integers, check_range
from charcnn_ext.ops.dispatch import is_exporting, joining
from charcnn_ext.ops.dropout import masked_dropout
from charcnn_ext.ops.linear import as_rows

_LOG_PROBS_AT_ONCE = 1 << 24


class SoftmaxOutput(NamedTuple):
    output: Tensor  # each target's log-probability; 0 where ignored
    loss: Tensor  # their negated mean over the targets that are not ignored


class TopK(NamedTuple):
    values: Tensor  # log-probabilities, highest first
    indices: Tensor


def _joined(parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Makes no call to torch that is not needed, since on one token those are much of the time."""
    with joining():
        whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return whole if whole.dim() == len(shape) else whole.view(shape)


class OutputLayer(nn.Module, ABC):
    """A distribution over `num_classes` for each of the hidden states (..., in_features)."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        ignore_index: int,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_at_least(1, in_features=in_features, num_classes=num_classes)
        self.in_features = in_features
        self.num_classes = num_classes
        self.ignore_index = ignore_index
        self.weight = nn.Parameter(
            torch.empty(num_classes, in_features, device=device, dtype=dtype)
        )
        self.bias = nn.Parameter(torch.empty(num_classes, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, hidden: Tensor, target: Tensor) -> SoftmaxOutput:
        if both := self._in_one_call(hidden, target):
            return both
        output = self._in_steps(hidden, target)
        return SoftmaxOutput(output, -output.sum() / (target.long() != self.ignore_index).sum())

    def target_log_prob(self, hidden: Tensor, target: Tensor) -> Tensor:
        """The log-probability of each target (...), and 0 at `ignore_index`."""
        refresh_weights(self)
        both = self._in_one_call(hidden, target)
        return both.output if both else self._in_steps(hidden, target)

    def _in_one_call(self, hidden: Tensor, target: Tensor) -> SoftmaxOutput | None:
        """`forward`, if a single kernel can give it."""
        return None

    def _in_steps(self, hidden: Tensor, target: Tensor) -> Tensor:
        rows, targets, ignored = self._checked(hidden, target)
        if is_exporting() or torch.jit.is_tracing() or rows.is_meta:
            # The shortcuts depend on the targets' values, which such a program does not know.
            chosen = self._log_prob(rows).gather(1, targets.unsqueeze(1)).squeeze(1)
            return chosen.masked_fill(ignored, 0).view_as(target)
        return self._target_log_prob(rows, targets, ignored).view(target.shape)

    def nll(
        self,
        hidden: Tensor,
        target: Tensor,
        scale: float = 1.0,
        *,
        dropout: float = 0.0,
        shared_dim: int | None = None,
    ) -> Tensor:
        """`scale` times the summed negative log-likelihood: the fastest loss to train on.

        In training mode `dropout` is first applied to `hidden`, with one mask along `shared_dim`.
        """
        hidden, mask = masked_dropout(hidden, dropout if self.training else 0.0, shared_dim)
        return self._nll(hidden, target, scale, mask)

    def _nll(self, hidden: Tensor, target: Tensor, scale: float, mask: Tensor | None) -> Tensor:
        return self.target_log_prob(hidden, target).sum() * -scale

    def log_prob(self, hidden: Tensor) -> Tensor:
        """The log-probability of every class: (..., num_classes)."""
        refresh_weights(self)
        return self._log_prob(self._rows(hidden)).view(*hidden.shape[:-1], self.num_classes)

    def topk(self, hidden: Tensor, k: int) -> TopK:
        """The k most probable classes, exactly: (..., k) each."""
        if not 1 <= k <= self.num_classes:
            raise ValueError(f"k: expected 1 to {self.num_classes}, received {k}")
        refresh_weights(self)
        parts = [self._topk(rows, k) for rows in self._chunks(hidden)]
        return TopK(*(_joined(part, (*hidden.shape[:-1], k)) for part in zip(*parts, strict=True)))

    def _topk(self, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self._log_prob(rows).topk(k)

    @torch.no_grad()
    def predict(self, hidden: Tensor) -> Tensor:
        """The most probable class: (...)."""
        refresh_weights(self)
        return _joined([self._predict(rows) for rows in self._chunks(hidden)], hidden.shape[:-1])

    def _predict(self, rows: Tensor) -> Tensor:
        return self._topk(rows, 1)[1].squeeze(1)

    @torch.no_grad()
    def sample(self, hidden: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """One class drawn from each distribution: (...)."""
        refresh_weights(self)
        return self._sample(self._rows(hidden), generator).view(hidden.shape[:-1])

    @abstractmethod
    def topk_among(self, rows: Tensor, k: int, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`topk` among the weight's rows whose label is not -1; on the CPU, without gradients."""

    @abstractmethod
    def _target_log_prob(self, rows: Tensor, targets: Tensor, ignored: Tensor) -> Tensor: ...

    @abstractmethod
    def _log_prob(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def _sample(self, rows: Tensor, generator: torch.Generator | None) -> Tensor: ...

    def _rows(self, hidden: Tensor) -> Tensor:
        check_features(hidden, "hidden", self.in_features, self.weight)
        return as_rows(hidden)

    def _chunks(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """The rows, few enough at a time that their whole distributions fit in memory."""
        rows, most = self._rows(hidden), max(1, _LOG_PROBS_AT_ONCE // self.num_classes)
        return (rows,) if rows.shape[0] <= most else rows.split(most)

    def _flat(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Hidden rows, and one int64 target for each."""
        rows = self._rows(hidden)
        check_integers(target, "target")
        if target.shape != hidden.shape[:-1]:
            raise ValueError(
                f"target: expected shape {tuple(hidden.shape[:-1])}, received {tuple(target.shape)}"
            )
        return rows, target.flatten().long()

    def _checked(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Hidden rows, flat targets with 0 for the ignored ones, and which those are."""
        rows, targets = self._flat(hidden, target)
        ignored = targets == self.ignore_index
        targets = targets.masked_fill(ignored, 0)
        check_range(targets, "target", self.num_classes)
        return rows, targets, ignored

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_classes}"
