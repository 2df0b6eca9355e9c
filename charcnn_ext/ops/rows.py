"""Sharing repeated words: find the distinct rows, and copy their results out. See csrc/rows.h."""

from typing import Any

import torch
from torch import Tensor

from charcnn_ext.ops import dispatch
from charcnn_ext.ops.dispatch import Launch, widen


def unique_rows(ids: Tensor) -> tuple[Tensor, Tensor]:
    """int64 (rows, length) -> (distinct, index) with distinct[index] == ids.

    On the CPU the distinct rows come once each, in order of appearance. Elsewhere counting them
    would synchronise the device, so like the reference this keeps every row.
    """
    if not dispatch.uses_kernels(ids):
        return ids, torch.arange(ids.shape[0], device=ids.device)
    return _unique_rows(ids)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """values[index] for (rows, dim) values and a flat index, with a faster gradient."""
    if not dispatch.uses_kernels(values) or not dispatch.needs_grad(values):
        return values.index_select(0, index)
    return _gather_rows(values, index)


def _run_unique_rows(launch: Launch, ids: Tensor) -> tuple[Tensor, Tensor]:
    distinct, index = ids.new_empty(ids.shape), ids.new_empty(ids.shape[0])
    count = launch("unique_rows", ids.device, (ids.contiguous(), distinct, index))
    return distinct.resize_(count, ids.shape[1]), index


def _fake_unique_rows(ids: Any) -> tuple[Tensor, Tensor]:
    # get_ctx().new_dynamic_size() would break the caller's graph unless fullgraph is set, and what
    # follows the break would be compiled again for each count.
    count = ids.fake_mode.shape_env.create_unbacked_symint()
    torch._check(count >= 0)
    return ids.new_empty(count, ids.shape[1]), ids.new_empty(ids.shape[0])


def _run_sum_rows(launch: Launch, values: Tensor, index: Tensor, groups: int) -> Tensor:
    wide = widen(values)
    sums = wide.new_empty(groups, values.shape[1])
    launch("sum_rows", values.device, (wide.contiguous(), index.contiguous(), sums))
    return dispatch.narrow(sums, values.dtype)


class GatherRowsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.groups = values.shape[0]
        return values.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        dispatch.refuse_second_derivative()
        return sum_rows(grad, *ctx.saved_tensors, ctx.groups), None


_unique_rows = dispatch.define(
    "unique_rows(Tensor ids) -> (Tensor, Tensor)", _run_unique_rows, fake=_fake_unique_rows
)
_gather_rows = dispatch.define(
    "gather_rows(Tensor values, Tensor index) -> Tensor",
    lambda launch, values, index: values.index_select(0, index),
    GatherRowsFunction.apply,
)
sum_rows = dispatch.define(
    "sum_rows(Tensor values, Tensor index, SymInt groups) -> Tensor", _run_sum_rows
)
