"""A capturable step as one node of `torch.compile`'s graph.

Dynamo follows only `step` here, which gathers tensors and settings so that it can guard them. The
ordinary code then runs on the compiler's stand-ins, and Inductor gets its operations.
"""

from contextlib import nullcontext
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._base.internals import DispatchMode
from .._base.precision import full_precision, is_lowered
from ..manifolds.sphere import SphereGeometry
from ..manifolds.stiefel import StiefelGeometry
from ._groups import Settings
from ._step import transaction
from ._step.batch import Batch, sort_into_batches

_optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NO_SETTINGS = ("params", "param_names", "manifold", "constraints")


def register(optimizer: Any) -> None:
    """Let the compiler take this optimizer's step."""
    _declare()
    _optimizers[id(optimizer)], optimizer._registered = optimizer, True


def step(optimizer: Any, given: Any) -> bool:
    """Put the step in the graph, if it can go there. `given` are the user's gradients, or None."""
    # On a GPU, Dynamo switches `capturable` on in any optimizer whose groups it sees read.
    if not _is_capturable(id(optimizer)):
        return False
    own = optimizer.__dict__
    groups = own["param_groups"]
    params = [p for group in groups for p in group["params"]]
    grads = [p.grad for p in params] if given is None else given
    grads = [grads] if isinstance(grads, Tensor) else grads
    if not isinstance(grads, (list, tuple)) or len(grads) != len(params):
        return False
    if not all(group["capturable"] for group in groups):
        return False
    for watch in own["_watches"]:
        watch.check()
    if not _is_ready(id(optimizer), tuple(g is not None for g in grads)):
        return False
    settings = [{k: v for k, v in group.items() if k not in _NO_SETTINGS} for group in groups]
    states = [dict(own["state"][p]) if p in own["state"] else {} for p in params]
    tallies = [own["_tallies"].get(p) for p in params]
    with torch.no_grad():
        _traced(id(optimizer), settings, params, list(grads), states, tallies)
    return True


def takes(batch: Batch) -> bool:
    """Other manifolds may hold tensors, which the compiler has no stand-ins for."""
    geometry = batch.geometry
    plain = isinstance(geometry, StiefelGeometry | SphereGeometry) and not geometry.overridden
    return geometry.unconstrained or (plain and not batch.params[0].is_complex())  # for Inductor


def _is_capturable(key: int) -> bool:
    """Runs while compiling, unseen by Dynamo."""
    return key in _optimizers and all(g["capturable"] for g in _optimizers[key].param_groups)


def _is_ready(key: int, stepping: tuple[bool, ...]) -> bool:
    """Runs while compiling, on the real tensors: checks them, and makes the state."""
    return _optimizers[key]._prepare_for_graph(stepping)


def _traced(
    key: int,
    settings: list[dict[str, Any]],
    params: list[Tensor],
    grads: list[Tensor | None],
    states: list[dict[str, Tensor]],
    tallies: list[Tensor | None],
) -> None:
    optimizer, batches, start = _optimizers[key], [], 0
    known = {p: dict(state) for p, state in zip(params, states, strict=True)}
    tally_of: dict[Tensor, Any] = dict(zip(params, tallies, strict=True))
    # The graph will run outside `full_precision`, so its products must look after themselves.
    with _ExactProducts() if is_lowered() else nullcontext(), full_precision():
        for live, values in zip(optimizer.param_groups, settings, strict=True):
            end = start + len(live["params"])
            group = Settings({**live, **values, "params": params[start:end]})
            batches += sort_into_batches(group, grads[start:end], known)
            start = end
        batches = [b for b in batches if b.geometry.unconstrained or b.params[0].numel()]
        for batch in batches:
            batch.touched, batch.tallies = False, [tally_of[p] for p in batch.params]
            batch.prepare(optimizer._plan)
        transaction.commit(transaction.unread(batches), known)


@cache
def _declare() -> None:
    """Not done on import, since it loads the compiler."""
    torch.compiler.allow_in_graph(_traced)
    torch.compiler.assume_constant_result(_is_ready)
    torch.compiler.assume_constant_result(_is_capturable)

    @torch.library.custom_op("stiefel::exact_product", mutates_args=())
    def exact_product(a: Tensor, b: Tensor) -> Tensor:
        with full_precision():
            return (a @ b).contiguous()

    exact_product.register_fake(lambda a, b: a.new_empty(*a.shape[:-1], b.shape[-1]))


class _ExactProducts(DispatchMode):
    """Replaces each matrix product by an operation that the compiler can't lower to TF32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("mm", "bmm"):
            return torch.ops.stiefel.exact_product(*args)
        if name.rstrip("_") not in ("addmm", "baddbmm"):
            return func(*args, **kwargs)
        start, beta = args[0], kwargs.get("beta", 1)
        result = torch.ops.stiefel.exact_product(*args[1:]) * kwargs.get("alpha", 1)
        result = result + start * beta if beta else result
        return start.copy_(result) if name.endswith("_") else result
