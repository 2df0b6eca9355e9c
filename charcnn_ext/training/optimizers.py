"""Clipping and updating, and weight averaging. Their state is plain named tensors, for saving."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from charcnn_ext.ops import clip_gradients, sgd_step
from charcnn_ext.training.config import Optimization

INNER_LAYERS = ("encoder.highway.", "encoder.mlp.", "context.")


class SGD:
    """Plain SGD, on dense or sparse gradients."""

    def __init__(self, model: nn.Module, options: Optimization) -> None:
        self.parameters, self.clip = list(model.parameters()), options.clip
        self.tensors: dict[str, Tensor] = {}

    def step(self, lr: float | Tensor) -> Tensor:
        """Update, drop the gradients, and return their norm before clipping."""
        return sgd_step(self.parameters, lr, self.clip)


class AdamW:
    """torch's fused AdamW, on dense gradients. Biases are not decayed."""

    def __init__(self, model: nn.Module, options: Optimization) -> None:
        self.parameters, self.clip = list(model.parameters()), options.clip
        by_decay = defaultdict(list)
        for name, parameter in model.named_parameters():
            factor = 1.0 if name.startswith(INNER_LAYERS) else options.outer_decay_factor
            by_decay[options.weight_decay * factor * (parameter.dim() > 1)].append(parameter)
        groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
        self.adamw = torch.optim.AdamW(groups, fused=True)
        self.tensors: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            state = self.adamw.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            self.tensors |= {f"{name}.{key}": tensor for key, tensor in state.items()}

    def step(self, lr: float | Tensor) -> Tensor:
        norm = clip_gradients(self.parameters, self.clip)
        for group in self.adamw.param_groups:
            group["lr"] = lr
            # torch needs this inside a CUDA graph's capture, and warns of it outside one.
            group["capturable"] = norm.is_cuda and torch.cuda.is_current_stream_capturing()
        self.adamw.step()
        self.adamw.zero_grad()
        return norm


Optimizer = SGD | AdamW
OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adamw": AdamW}


class Average:
    """A moving average of the weights over about the last `share` of the steps; 0 is none."""

    INTERVAL = 8  # neighbouring steps are nearly equal, and each update is a pass over memory

    def __init__(self, model: nn.Module, share: float) -> None:
        self.share = share
        self.weights = {name: p.detach() for name, p in model.named_parameters()} if share else {}
        self.tensors = {name: weight.clone() for name, weight in self.weights.items()}

    def update(self, step: int) -> None:
        if self.share and (step < self.INTERVAL or step % self.INTERVAL == 0):
            rate = min(1.0, self.INTERVAL / (self.share * step))
            torch._foreach_lerp_([*self.tensors.values()], [*self.weights.values()], rate)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Let the model have the averaged weights for a while."""
        current = {name: weight.clone() for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            weight.copy_(self.tensors[name])
        try:
            yield
        finally:
            for name, weight in self.weights.items():
                weight.copy_(current[name])
