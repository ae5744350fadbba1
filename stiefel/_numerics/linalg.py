"""Products, factors and measures of orthogonality, as pure functions of real or complex batches.

None reads from an accelerator.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._base.devices import is_accelerated, off_mps
from .._base.internals import is_intercepted, is_transformed, untransformed
from .._base.precision import double, widen

_Method = TypeVar("_Method", bound=Callable[..., Tensor])

BLOCK_ROWS = 1 << 14  # the rows of a very tall matrix that are worked on at a time
# BLAS adds terms one by one, and where they are alike its roundings pile up: 2,000 equal ones are
# off by 2e-5 in float32, and small ones after a large one vanish. These sums are short enough.
_SHORT_SUM = {torch.float32: 64, torch.float64: 1024}

INVERSE_ROOT = [math.comb(2 * k, k) / (-4) ** k for k in range(32)]  # (1 + e)^(−1/2) in powers of e


def skew(a: Tensor) -> Tensor:
    return (a - a.mH).mul_(0.5)


def sym(a: Tensor) -> Tensor:
    return (a + a.mH).mul_(0.5)


def shift_(a: Tensor, value: float) -> Tensor:
    """A + value·I, in place."""
    if a.ndim == 2 and (p := a.shape[0]) <= 32 and a.is_cpu and not is_intercepted():
        return a.add_(_identity(p, a.dtype), alpha=value)  # one call in place of three
    a.diagonal(dim1=-2, dim2=-1).add_(value)
    return a


@cache
@torch.inference_mode(False)
def _identity(p: int, dtype: torch.dtype) -> Tensor:
    with untransformed():
        return torch.eye(p, dtype=dtype, device="cpu")


def add_product(c: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """beta·C + alpha·AB, in one call where torch has one."""
    if c.ndim == a.ndim == b.ndim == 2:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    if c.ndim == a.ndim == b.ndim == 3 and len(a) == len(b):
        return torch.baddbmm(c, a, b, alpha=alpha, beta=beta)
    if c.ndim > 3 and c.shape[:-2] == a.shape[:-2] == b.shape[:-2]:
        stacks = (t.flatten(0, -3) for t in (c, a, b))
        return torch.baddbmm(*stacks, alpha=alpha, beta=beta).unflatten(0, c.shape[:-2])
    return torch.add(c if beta == 1 else c * beta, a @ b, alpha=alpha)


def add_product_(c: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """C + alpha·AB, in place."""
    if c.ndim == 2:
        return c.addmm_(a, b, alpha=alpha)
    if c.ndim > 3 and not (c.is_contiguous() or c.mT.is_contiguous()):
        return c.add_(a @ b, alpha=alpha)
    c.flatten(0, -3).baddbmm_(a.flatten(0, -3), b.flatten(0, -3), alpha=alpha)
    return c


def add_scaled(
    a: Tensor, b: Tensor, scale: float | Tensor, times: int = 1, out: Tensor | None = None
) -> Tensor:
    """A + times·scale·B."""
    if isinstance(scale, Tensor):
        return torch.addcmul(a, b, scale, value=times, out=out)
    return torch.add(a, b, alpha=times * scale, out=out)


def largest(a: Tensor) -> Tensor:
    """max|A|, one value a matrix."""
    if is_accelerated(a) or is_intercepted():  # one call, which on the CPU is the slower way
        return torch.linalg.vector_norm(a, math.inf, (-2, -1), keepdim=True)
    return a.abs().amax((-2, -1), keepdim=True)


def is_wide(x: Tensor) -> bool:
    shape = x.shape
    return shape[-2] < shape[-1]


def in_row_blocks(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """The tensors cut into blocks of the same rows, so that CPU temporaries stay in the cache."""
    first = tensors[0]
    n, p = first.shape[-2:]
    if is_accelerated(first) or n < 256 or first.numel() <= 1 << 16 or is_intercepted():
        return [tensors]
    count = max(3, n // max(BLOCK_ROWS // 2, (1 << 17) // p))
    return zip(*(t.tensor_split(count, -2) for t in tensors), strict=True)


def overlap(a: Tensor, b: Tensor) -> Tensor:
    """AᴴB, or BAᴴ for wide matrices."""
    return b @ a.mH if is_wide(a) else a.mH @ b


def mix(a: Tensor, small: Tensor) -> Tensor:
    """A·small, or small·A for a wide A."""
    return small @ a if is_wide(a) else a @ small


def add_mix(c: Tensor, a: Tensor, small: Tensor, alpha: float) -> Tensor:
    """C + alpha·`mix(a, small)`."""
    return add_product(c, small, a, alpha) if is_wide(a) else add_product(c, a, small, alpha)


def on_tall(method: _Method) -> _Method:
    """Extend a method that is written for tall matrices to wide ones."""

    @wraps(method)
    def extended(self: object, x: Tensor, *others: Tensor) -> Tensor:
        if not is_wide(x):
            return method(self, x, *others)
        return method(self, x.mH, *(a.mH for a in others)).mH.resolve_conj()

    return cast(_Method, extended)


@off_mps
def orientation(x: Tensor) -> Tensor:
    """The sign of det X."""
    return torch.linalg.slogdet(widen(x.detach())).sign


def orient_(x: Tensor, sign: float | Tensor) -> Tensor:
    """Give det X that sign, by negating the first column where it has the other."""
    x[..., 0] *= (sign * orientation(x)).unsqueeze(-1)
    return x


def exact_gram(x: Tensor, image: Tensor | None = None) -> Tensor:
    """XᴴX, or XᴴBX given the image BX, in double precision however long the columns are."""
    # Single precision is summed in double, and what has no more digits to gain, in short runs.
    widens = double(x.new_empty(0)).dtype != x.dtype
    total: Any = None
    if widens and image is None:
        for (rows,) in in_row_blocks(x):
            total = gram(double(rows), total)
        return total
    n = x.shape[-2]
    run = BLOCK_ROWS if widens else max(_SHORT_SUM[x.dtype.to_real()], math.isqrt(n))
    for start in range(0, n, run):
        a = double(x.narrow(-2, start, length := min(run, n - start)))
        term = gram(a) if image is None else a.mH @ double(image.narrow(-2, start, length))
        total = total.add_(term) if start else term
    return total


def defect(x: Tensor, image: Tensor | None = None) -> Tensor:
    """XᴴX − I, or XᴴBX − I given the image BX, to a few ε."""
    if x.shape[-2] <= _SHORT_SUM[x.dtype.to_real()]:
        return shift_(gram(x) if image is None else x.mH @ image, -1)
    if is_accelerated(x):
        return narrow_defect(x, image)
    return shift_(exact_gram(x, image), -1).to(x.dtype)


def narrow_defect(x: Tensor, image: Tensor | None = None) -> Tensor:
    """`defect` in X's own precision, and in a number of calls that doesn't grow with X.

    Short runs of rows would take too much memory for many columns. There X is split into H + L,
    with H on a grid so coarse that HᴴH is exact in any order of summing, and a small L.
    """
    n, p = x.shape[-2:]
    run = _SHORT_SUM[x.dtype.to_real()]
    if p <= 2 * run or image is not None:
        return shift_(_in_runs(x, x if image is None else image, max(run, p // 2)), -1)
    large = 2 / torch.finfo(x.dtype).eps ** 0.5  # adding it rounds off half of the digits
    shift = complex(large, large) if x.is_complex() else large
    high = x + shift - shift
    low, e = x - high, shift_(high.mH @ high, -1)
    rest = low.mH @ (x + high) if n <= 128 * run else _in_runs(low, x + high, p)
    return e.add(rest + rest.mH, alpha=0.5)


def _in_runs(a: Tensor, b: Tensor, run: int) -> Tensor:
    """AᴴB, as a pairwise sum over runs of rows."""
    count, rest = divmod(a.shape[-2], run)
    if a.shape[-2] <= run:
        return a.mH @ b
    runs = [t.narrow(-2, rest, count * run).unflatten(-2, (count, run)) for t in (a, b)]
    total = (runs[0].mH @ runs[1]).sum(-3)
    return add_product(total, a.narrow(-2, 0, rest).mH, b.narrow(-2, 0, rest)) if rest else total


def rough_defect(x: Tensor, plain_gram: Tensor) -> Tensor:
    """XᴴX − I, over the given XᴴX: exact enough to tell whether X needs a repair, not to make it.

    The diagonal, where every term has one sign, comes from torch's pairwise sum.
    """
    if x.shape[-2] > _SHORT_SUM[x.dtype.to_real()]:
        sums = (torch.linalg.vecdot(rows, rows, dim=-2) for (rows,) in in_row_blocks(x))
        plain_gram.diagonal(dim1=-2, dim2=-1).copy_(reduce(torch.add, sums))
    return shift_(plain_gram, -1)


@cache
def defect_limits(dtype: torch.dtype, p: int) -> tuple[float, float]:
    """The largest max|XᴴX − I| that needs no repair, and the largest that one repair mends.

    A repair leaves at most p·max|E|². In double precision the limit is tighter still, because
    the defect also bounds how far the step is from its formula.
    """
    if dtype.to_real() == torch.float32:
        return 2e-6, (1e-6 / p) ** 0.5
    return 1e-14, 1e-11


def repair(x: Tensor) -> Tensor:
    """One Newton–Schulz step X(I − E/2), which takes the defect E to about −¾E²."""
    return add_product(x, x, defect(x), -0.5)


def repair_(x: Tensor) -> None:
    """`repair` in place, which takes less memory."""
    e = defect(x)
    for (rows,) in in_row_blocks(x):
        rows.sub_(rows @ e, alpha=0.5)


@off_mps
def inverse(m: Tensor) -> Tensor:
    """M⁻¹, without the device read that `torch.linalg.inv` makes to check its result."""
    return torch.linalg.inv_ex(m).inverse


@off_mps
def qr(z: Tensor) -> Tensor:
    """The Q of Z = QR in which R has a non-negative diagonal."""
    q, r = torch.linalg.qr(z)
    diagonal = r.diagonal(dim1=-2, dim2=-1)
    # LAPACK's Q can be finite for a Z that isn't, and the sign of a NaN is 0.
    return q * (torch.where(diagonal == 0, 1, diagonal.sgn()) + 0 * diagonal).unsqueeze(-2)


@off_mps
def cholesky_qr(z: Tensor, image: Tensor | None = None) -> Tensor:
    """`qr` for a Z that is nearly orthonormal already, in B's inner product if given BZ."""
    r = torch.linalg.cholesky_ex(shift_(defect(z, image), 1), upper=True).L
    return torch.linalg.solve_triangular(r, z, upper=True, left=False)


def gram(x: Tensor, total: Tensor | None = None) -> Tensor:
    """XᴴX, added to a Hermitian `total` if there is one, which may be overwritten.

    On the CPU a large one is put together from the blocks on and above its diagonal.
    """
    *batch, n, p = x.shape
    if n > BLOCK_ROWS and not is_accelerated(x):
        whole = torch.stack([gram(rows) for rows in x.split(BLOCK_ROWS, -2)]).sum(0)
        return whole if total is None else total.add_(whole)
    if is_accelerated(x) or is_transformed():
        return x.mH @ x if total is None else total + x.mH @ x
    if p < 320:
        return x.mH @ x if total is None else add_product_(total, x.mH, x)
    total = x.new_zeros(*batch, p, p) if total is None else total
    left, right = slice(p // 2), slice(p // 2, p)
    for half in (left, right):
        gram(x[..., half], total[..., half, half])
    corner = add_product_(total[..., left, right], x[..., left].mH, x[..., right])
    total[..., right, left] = corner.mH
    return total


def expm(s: Tensor, squarings: int) -> Tensor:
    """exp(S) by a fixed number of squarings, exact for ‖S‖₂ up to 2^(squarings − 6).

    `torch.matrix_exp` reads S's norm from the device, and is off by 1e-11 at a norm of 0.05.
    Squaring F = exp(S) − I loses nothing when S was scaled down further than it needed. The
    series stops at an odd power, so its error is Hermitian and shows as a defect.
    """
    s = s * 2.0**-squarings
    f = s / 7
    for k in range(6, 0, -1):
        f = add_product(s, s, f) / k
    for _ in range(squarings):
        f = add_product(2 * f, f, f)
    return shift_(f, 1)
