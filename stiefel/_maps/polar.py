"""The nearest matrix with orthonormal columns, with derivatives that hold at equal singular values.

For Z = YH with H Hermitian, a change G of Z changes Y by YΩ + (G − YYᴴG)H⁻¹, where Ω is skew and
HΩ + ΩH = YᴴG − GᴴY. That map is its own adjoint.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.devices import off_mps
from .._kernel import rotations as compiled
from .._numerics.derivatives import with_pullback
from .._numerics.linalg import inverse, orientation, repair, skew, sym
from . import rotations


def nearest(z: Tensor, proper: bool = False) -> Tensor:
    """UVᴴ for a tall Z = UΣVᴴ. If `proper`, U·diag(1, …, 1, det UVᵀ)·Vᵀ (Kabsch, 1978).

    On CUDA, torch's SVD waits for the device.
    """
    return with_pullback(lambda z: _nearest(z, proper), _pullback, z)


def _nearest(z: Tensor, proper: bool) -> Tensor:
    if not compiled.takes(z):
        return _by_svd(z, proper)
    y, found = compiled.nearest(z, proper)
    if not found:
        left = y[..., 0, 0].isnan()
        y[left] = _by_svd(z[left], proper)
    return y


@off_mps
def _by_svd(z: Tensor, proper: bool) -> Tensor:
    u, _, vh = torch.linalg.svd(z, full_matrices=False)
    if proper:
        u[..., -1] *= orientation(u @ vh)[..., None]
    return repair(u @ vh)


def _pullback(g: Tensor, y: Tensor, z: Tensor) -> Sequence[Tensor]:
    h, b = sym(y.mH @ z), y.mH @ g
    change = y @ _lyapunov(h, 2 * skew(b))
    return [change if z.shape[-2] == z.shape[-1] else change + (g - y @ b) @ inverse(h)]


def _lyapunov(h: Tensor, c: Tensor) -> Tensor:
    """The skew Ω with HΩ + ΩH = C, for a skew C."""

    def pullback(g: Tensor, omega: Tensor, h: Tensor, c: Tensor) -> Sequence[Tensor]:
        multiplier = _lyapunov(h, skew(g))
        return 2 * sym(multiplier @ omega), multiplier

    return with_pullback(rotations.lyapunov if rotations.fits(h) else _by_eigh, pullback, h, c)


@off_mps
def _by_eigh(h: Tensor, c: Tensor) -> Tensor:
    values, u = torch.linalg.eigh(h)
    core = skew(u.mH @ c @ u) / (values[..., None] + values[..., None, :])
    if not h.is_complex():  # where one singular value of zero does no harm
        core.diagonal(dim1=-2, dim2=-1).zero_()
    return u @ core @ u.mH
