"""How a stored tensor, perhaps sharded over processes, maps to the matrices a manifold sees."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.internals import fsdp_copies, is_flattened
from .._base.precision import widen
from ..manifolds import Manifold
from ..manifolds.base import Geometry, geometry_of


class Constraint(NamedTuple):
    """A manifold, and the way to cut a parameter into its matrices.

    Each matrix is `gain` times a point of the manifold. Pickled modules and optimizers name this
    class and hold its fields in this order.
    """

    manifold: Manifold
    blocks: int = 1
    flatten: bool = False
    gain: float = 1.0

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.manifold)

    def check(self, param: Tensor, name: str) -> None:
        """Raise unless `param` can carry this constraint. Reads no values."""
        if not isinstance(self.manifold, Manifold):
            raise TypeError(
                f"the manifold of {name} must be an instance such as stiefel.Stiefel(), "
                f"not {self.manifold!r}"
            )
        if not self.geometry.unconstrained:
            refuse_flattened(param, name)
        if self.gain != 1:
            self._check_gain(name)
        if type(self.blocks) is not int or self.blocks < 1:
            raise ValueError(f"blocks must be a positive integer, not {self.blocks!r}")
        if self.blocks > 1 or self.flatten:
            if param.ndim < 2 or param.layout != torch.strided:
                raise ValueError(f"{name} is not a dense matrix: leave out blocks and flatten")
            rows = param.shape[0 if self.flatten else -2]
            if rows % self.blocks:
                raise ValueError(
                    f"{name} has {rows} rows, which don't split into blocks={self.blocks}: "
                    "choose a divisor of the rows"
                )
            param = self.meta_matrices(param)
        self.geometry.check(param, name)

    def _check_gain(self, name: str) -> None:
        if not isinstance(self.gain, int | float) or not 0 < self.gain < math.inf:
            raise ValueError(
                f"the gain of {name} must be a positive number, not {self.gain!r}. To take the "
                'weight\'s own, pass gain="keep" to constrain'
            )
        if self.geometry.linear:
            raise ValueError(
                f"{name} is on {self.geometry.name}, which has no scale to hold: leave out gain"
            )

    def point(self, matrices: Tensor) -> Tensor:
        """What the manifold sees of a weight's matrices: no gain, and at least single precision."""
        return widen(matrices) if self.gain == 1 else widen(matrices) / self.gain

    def holds(self, matrices: Tensor, dtype: torch.dtype) -> Tensor:
        """Whether each matrix of a weight that is stored in `dtype` meets this, to rounding."""
        geometry = self.geometry
        return geometry.holds(widen(matrices), dtype, geometry.residual(self.point(matrices)))

    def off_message(self, name: str, residual: float, remedy: str) -> str:
        if self.gain != 1:
            remedy += (
                f". Its gain is {self.gain:.6g}: if it was loaded with another, give "
                'set_constraints the saved ones, or constrain it with gain="keep" after loading'
            )
        return self.geometry.off_message(name, residual, remedy)

    def matrices(self, t: Tensor) -> Tensor:
        """`t` as a batch of matrices: a view where its strides allow, and a copy otherwise."""
        if self.flatten:
            t = t.to_dense().flatten(1)
        if self.blocks > 1:
            t = t.to_dense().unflatten(-2, (self.blocks, -1))
        return t

    def meta_matrices(self, t: Tensor) -> Tensor:
        """A tensor with the shape and dtype of `matrices(t)`, and no values."""
        return self.matrices(torch.empty(t.shape, dtype=t.dtype, device="meta"))

    def load(self, t: Any) -> Tensor:
        """The matrices of a stored tensor. Shards are gathered unless they can step alone."""
        if is_sharded(t):
            t = t.to_local() if self.geometry.unconstrained else t.full_tensor()
        return self.matrices(t)

    def store(self, t: Any, value: Tensor) -> None:
        """Write back what `load` returned."""
        if not is_sharded(t):
            torch.ops.aten.copy_(t, value.reshape(t.shape))  # `t.copy_` fails on fake CUDA tensors
        elif self.geometry.unconstrained:
            t.to_local().copy_(value.reshape(t.to_local().shape))
        else:
            t.copy_(shard_like(value.reshape(t.shape), t))


def shard_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's shard of a tensor that every rank has."""
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return shard.to(like.device)  # which under CPUOffloadPolicy is not the mesh's


def local(t: Any) -> Tensor:
    """This rank's shard of `t`, or all of it if it is not sharded."""
    return t.to_local() if is_sharded(t) else t


def is_sharded(t: Tensor) -> bool:
    """Whether `t` is a DTensor, without the slow import of that class."""
    return hasattr(t, "device_mesh")


def shards_by_copy() -> dict[int, Tensor]:
    """The sharded parameters, by the ids of the temporary copies that FSDP2 has put in their place.

    A module holds such copies from a forward pass until it is resharded, which may be much later.
    """
    return {id(copy): param for copy, param, _ in fsdp_copies()}


def stored(param: Any) -> Any:
    """The tensor that optimizers hold for a module's parameter, or None for None."""
    return param if is_sharded(param) else shards_by_copy().get(id(param), param)


def stored_parameters(module: nn.Module) -> dict[str, Any]:
    """The `stored` parameters of a module. A tied one comes under each of its names."""
    shards, found = shards_by_copy(), {}
    for name, param in module.named_parameters(remove_duplicate=False):
        if name.endswith("_flat_param"):  # which has taken the place of the parameters
            refuse_flattened(param, f"this {type(module).__name__}'s weights")
        found[name] = shards.get(id(param), param)
    return found


def reshard(params: Iterable[Tensor]) -> None:
    """Drop FSDP2's copies of these parameters, so that its next forward pass gathers them anew."""
    wanted = set(map(id, params))
    for _, param, put_back in list(fsdp_copies()):
        if id(param) in wanted:
            put_back()


def refuse_flattened(param: Any, name: str) -> None:
    """Raise if FSDP1 has taken `param`."""
    if isinstance(param, Tensor) and is_flattened(param):
        raise TypeError(
            f"FullyShardedDataParallel (FSDP1) has flattened {name}, so no constraint can be "
            "kept: use fully_shard (FSDP2), which is fsdp_version=2 in Accelerate and "
            "Transformers, and ModelParallelStrategy in Lightning"
        )
