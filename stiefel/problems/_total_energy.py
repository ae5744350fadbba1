"""A model of electronic structure."""

import scipy.sparse
import torch
from torch import Tensor

from ..manifolds import Grassmann
from ._inputs import Device, require_between, require_rank, start
from ._problem import Answer, Problem


def total_energy(
    n: int = 100,
    rank: int = 20,
    alpha: float = 1.0,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
) -> Problem:
    """Minimize the total energy of a one-dimensional Kohn–Sham model.

    That is ½ tr(XᵀLX) + (α/4) ρᵀL⁻¹ρ, with the density ρ = diag(XXᵀ) and L = tridiag(−1, 2, −1).

    Args:
        n: the number of grid points.
        rank: the number of orbitals.
        alpha: the strength α of the repulsion.
    """
    require_rank(rank, n, "n")
    require_between("alpha", alpha, 0)

    def energy(x: Tensor) -> Tensor:
        # L = DᵀD for the differences D with zero ends, and ρᵀL⁻¹ρ = ‖field‖² by Gauss's law.
        kinetic = torch.nn.functional.pad(x, (0, 0, 1, 1)).diff(dim=0).square().sum()
        charge = torch.nn.functional.pad(x.square().sum(1), (1, 0)).cumsum(0)
        field = charge - charge.mean()
        return kinetic / 2 + alpha / 4 * field.square().sum()

    # The Hessian is about L plus the potential's depth, and needs no help if that is large.
    depth = alpha * rank**2 / 2
    stiffness = scipy.sparse.diags_array([-1, 2 + depth, -1], offsets=[-1, 0, 1], shape=(n, n))
    return Problem(
        energy,
        start(Grassmann(), n, rank, dtype=dtype, device=device),
        Grassmann(),
        precondition=stiffness if depth < 0.1 else None,
        answer=lambda x: Answer(x, picture="density"),
    )
