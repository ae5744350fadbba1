"""A capturable step as one node of `torch.compile`'s graph.

Dynamo follows only `step` here, which gathers tensors and settings so that it can guard them. The
ordinary code then runs on the compiler's stand-ins, and Inductor gets its operations.
"""

from contextlib import nullcontext
from functools import cache
from itertools import count, islice
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._base.internals import DispatchMode, mark_static
from .._base.precision import full_precision, is_lowered, no_inference
from ..constraints._layout import is_sharded
from ..constraints._marks import note_replayed
from ..manifolds.sphere import SphereGeometry
from ..manifolds.stiefel import StiefelGeometry
from ._groups import Group, Settings, params_of
from ._step import transaction
from ._step.batch import Batch
from ._step.overlap import require_separate
from ._stepper import Stepper

_optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
# A graph names its optimizer by a number that is the same in each run, so that it can be cached.
_numbered: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = count()
_NO_SETTINGS = ("params", "param_names", "manifold", "constraints")


def register(optimizer: Any) -> None:
    """Let the compiler take this optimizer's step."""
    _declare()
    if id(optimizer) not in _optimizers:
        optimizer._number, optimizer._registered = next(_numbers), True
        _optimizers[id(optimizer)] = _numbered[optimizer._number] = optimizer
        optimizer.register_state_dict_pre_hook(_look_for_skips)


def _look_for_skips(optimizer: Any) -> None:
    """A replayed CUDA graph runs no Python, so saving is the one chance to tell of its skips."""
    optimizer._stepper.skips.look(optimizer.param_groups, optimizer.state)


def step(optimizer: Any, given: Any) -> bool:
    """Put the step in the graph, if it can go there. `given` are the user's gradients, or None."""
    # On a GPU, Dynamo switches `capturable` on in any optimizer whose groups it sees read.
    if not _is_capturable(id(optimizer)):
        return False
    own = optimizer.__dict__
    groups = own["param_groups"]
    params = params_of(groups)
    grads = [p.grad for p in params] if given is None else given
    grads = [grads] if isinstance(grads, Tensor) else grads
    if not isinstance(grads, (list, tuple)) or len(grads) != len(params):
        return False
    if not all(group["capturable"] for group in groups):
        return False
    for watch in own["_watches"]:
        watch.check(groups)
    if not _is_ready(id(optimizer), tuple(g is not None for g in grads)):
        return False
    settings = [{k: v for k, v in group.items() if k not in _NO_SETTINGS} for group in groups]
    states = [dict(own["state"][p]) if p in own["state"] else {} for p in params]
    tallies = [own["_stepper"].tallies.get(p) for p in params]
    with torch.no_grad():
        _traced(id(optimizer), settings, params, list(grads), states, tallies)
    return True


def _is_capturable(key: int) -> bool:
    """Whether all of an optimizer's groups are. This runs while compiling, unseen by Dynamo."""
    return key in _optimizers and all(g["capturable"] for g in _optimizers[key].param_groups)


def _is_ready(key: int, stepping: tuple[bool, ...]) -> bool:
    """Whether the compiler can take the step. If so, make the state that it will write to.

    This runs while compiling, on the real tensors.
    """
    optimizer = _optimizers[key]
    params = params_of(optimizer.param_groups)
    if optimizer._loaded_supports or any(
        is_sharded(p) or p.layout != torch.strided for p in params
    ):
        return False
    with no_inference(), torch.no_grad():
        grads = [p.detach() if steps else None for p, steps in zip(params, stepping, strict=True)]
        batches = optimizer._stepper.batches(optimizer.param_groups, grads, optimizer.state)
        if not all(map(_is_traceable, batches)):
            return False
        require_separate(batches)
        note_replayed(params)
        for batch in batches:
            batch.keep_state(optimizer.state)
            for t in (*batch.tallies, *(t for state in batch.states for t in state.values())):
                mark_static(t)
    return True


def _is_traceable(batch: Batch) -> bool:
    """False on manifolds that may hold tensors, which the compiler has no stand-ins for."""
    geometry = batch.geometry
    plain = isinstance(geometry, StiefelGeometry | SphereGeometry) and not geometry.overridden
    return geometry.unconstrained or (plain and not batch.params[0].is_complex())  # for Inductor


def _traced(
    key: int,
    settings: list[dict[str, Any]],
    params: list[Tensor],
    grads: list[Tensor | None],
    states: list[dict[str, Tensor]],
    tallies: list[Any],
) -> None:
    """The step on the compiler's stand-ins."""
    optimizer, remaining = _optimizers[key], iter(params)
    groups: list[Group] = [
        Settings({**live, **values, "params": list(islice(remaining, len(live["params"])))})
        for live, values in zip(optimizer.param_groups, settings, strict=True)
    ]
    known = {p: dict(state) for p, state in zip(params, states, strict=True)}
    stepper = Stepper(optimizer._plan)
    stepper.tallies.update(zip(params, tallies, strict=True))
    # The graph will run outside `full_precision`, so its products must look after themselves.
    with _ExactProducts() if is_lowered() else nullcontext(), full_precision():
        batches = stepper.batches(groups, grads, known, touched=False)
        transaction.commit(transaction.propose_all(batches, batches), known)
    if batches:
        torch.ops.stiefel.count_step(batches[0].tallies[0], optimizer._number)


@cache
def _declare() -> None:
    """Tell the compiler of the functions here. That loads it, so it is not done on import."""
    torch.compiler.allow_in_graph(_traced)
    torch.compiler.assume_constant_result(_is_ready)
    torch.compiler.assume_constant_result(_is_capturable)

    @torch.library.custom_op("stiefel::exact_product", mutates_args=())
    def exact_product(a: Tensor, b: Tensor) -> Tensor:
        with full_precision():
            return (a @ b).contiguous()

    exact_product.register_fake(lambda a, b: a.new_empty(*a.shape[:-1], b.shape[-1]))

    # The compiler would drop an operation that claims to write nothing.
    @torch.library.custom_op("stiefel::count_step", mutates_args=("tally",))
    def count_step(tally: Tensor, number: int) -> None:
        optimizer = _numbered[number]
        optimizer._stepper.skips.count_step(optimizer.param_groups, optimizer.state)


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
