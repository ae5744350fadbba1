"""Where a step's gradients come from: a loss, or a list that the user computed."""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._base.internals import next_node_number, node_number
from ..sparse._entries import check_indices

_USED = "stiefel.stepped"  # marks a loss's graph node

_STALE = (
    "this loss is stale: its graph was used by an earlier backward() or step(), or the parameters "
    "have changed since. Compute the loss again inside the loop, and call either "
    "step(loss=loss) or loss.backward() followed by step()"
)
_DETACHED = (
    "the loss doesn't depend on any of the optimizer's parameters: compute it from the tensors "
    "that you gave the optimizer, with requires_grad set, outside torch.no_grad(), and with no "
    ".detach(), .item() or NumPy on the way"
)


class Losses(threading.local):
    """Differentiates an optimizer's losses, and notices one that was built before its last step.

    A graph that saved no parameter can't tell that by itself. Autograd numbers the nodes that each
    thread makes, so each thread has its own record.
    """

    def __init__(self) -> None:
        self.end = next_node_number()  # the first node after the last step
        self.stale = range(0)  # the nodes made between that step's loss and the step itself
        self.moved: set[int] = set()  # the ids of its parameters

    def differentiate(self, loss: Tensor, params: list[Tensor]) -> list[Tensor | None]:
        """One gradient for each parameter, or None. This frees the graph and leaves `.grad`."""
        grads = _of_loss(loss, params)
        node = -1 if loss.grad_fn is None else node_number(loss.grad_fn)
        moved = {id(p) for p, g in zip(params, grads, strict=True) if g is not None}
        if node in self.stale and moved & self.moved:
            raise RuntimeError(_STALE)
        self.pending = node, moved
        return grads

    def stepped(self) -> None:
        """Note that the last loss has led to a step."""
        (node, self.moved), start, self.end = self.pending, self.end, next_node_number()
        # A loss that another thread made has a number that means nothing here.
        self.stale = range(node + 1, self.end) if start <= node else range(0)


def _of_loss(loss: Tensor, params: list[Tensor]) -> list[Tensor | None]:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, not {type(loss).__name__}: leave out .item()")
    if loss.numel() != 1 or loss.is_complex():
        raise ValueError(
            f"the loss must be one real number, not {loss.dtype} of shape {tuple(loss.shape)}: "
            "reduce it with .sum() or .mean(), and take .real or .abs() of a complex one"
        )
    if _is_distributed():
        raise RuntimeError(
            "step(loss=...) would bypass the averaging of gradients across processes: call "
            "loss.backward() and then step(). If the processes are meant to differ, use "
            "step(grads=torch.autograd.grad(loss, params))"
        )
    live = [p for p in params if p.requires_grad]
    if not loss.requires_grad or not live:
        raise ValueError(_DETACHED)
    marks: Any = {} if loss.grad_fn is None else loss.grad_fn.metadata
    if _USED in marks:
        raise RuntimeError(_STALE)
    try:
        grads = torch.autograd.grad(loss, live, allow_unused=True)
    except RuntimeError as error:
        if "a second time" in str(error):
            raise RuntimeError(_STALE) from None
        if "modified by an inplace operation" in str(error):  # perhaps by the user's own code
            raise RuntimeError(_STALE) from error
        raise
    if all(g is None for g in grads):
        raise ValueError(_DETACHED)
    marks[_USED] = True
    return _spread(grads, params)


def given(grads: Tensor | Iterable[Tensor | None], params: list[Tensor]) -> list[Tensor | None]:
    """One gradient for each parameter, from one for each or one for each trainable parameter."""
    found: list[Tensor | None] = [grads] if isinstance(grads, Tensor) else list(grads)
    for g in found:
        if g is not None and not isinstance(g, Tensor):
            raise TypeError(f"grads must hold tensors or None, not {type(g).__name__}")
        if g is not None and g.layout in (torch.sparse_coo, torch.sparse_csr) and g.is_cpu:
            check_indices(g, "a gradient")
    if len(found) == len(params):
        return found
    if len(found) == sum(p.requires_grad for p in params):
        return _spread(found, params)
    raise ValueError(
        f"got {len(found)} gradients for {len(params)} parameters: pass one for each, in the "
        "optimizer's order, with None for those that shouldn't move"
    )


def _spread(grads: Iterable[Tensor | None], params: list[Tensor]) -> list[Tensor | None]:
    """The gradients of the trainable parameters, with None put in for each of the others."""
    remaining = iter(grads)
    return [next(remaining) if p.requires_grad else None for p in params]


def _is_distributed() -> bool:
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
