"""Compiling a unitary matrix into two-qubit gates."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Stiefel
from ._inputs import (
    Array,
    Device,
    Source,
    as_tensor,
    dense,
    matrix_from,
    reads_files,
    require_between,
    start,
)
from ._problem import Answer, Problem, precision

_MAX_QUBITS = 10


@reads_files
def unitary_synthesis(
    target: Source = None,
    qubits: int | None = None,
    gates: int | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: Device = None,
    **file: Any,
) -> Problem:
    """Fit a circuit U of complex 4 × 4 gates to a d × d unitary T: minimize ‖U − T‖²/(2d).

    The gates act on neighbouring qubits in a brick wall: (0, 1), (2, 3), ..., then (1, 2), ...,
    and again. Qubit 0 is the most significant bit of an index. The minimum is 0 if there are
    enough gates.

    Args:
        target: a unitary matrix of size 2^qubits. Without one, the quantum Fourier transform.
        qubits: the number of qubits: that of the target, or 3.
        gates: the number of gates. The default has half as many parameters again as a general
            unitary needs, which is 11 gates for 3 qubits and 43 for 4.
    """
    if target is None:
        qubits = 3 if qubits is None else qubits
        require_between("qubits", qubits, 2, _MAX_QUBITS)
        target = np.fft.ifft(np.eye(2**qubits), norm="ortho")
    wanted = _unitary(matrix_from(target, "target", file), qubits)
    d = len(wanted)
    qubits = d.bit_length() - 1
    if gates is None:  # a gate adds 9 parameters that its neighbours can't make up for
        gates = math.ceil(1.5 * (d * d - 1) / 9) if qubits > 2 else 1
    require_between("gates", gates, 1, 10**8 // d**2, f" for {qubits} qubits")
    wall = [*range(0, qubits - 1, 2), *range(1, qubits - 1, 2)]
    places = [wall[k % len(wall)] for k in range(gates)]
    dtype = dtype.to_complex()
    t = as_tensor(wanted, dtype, device)

    def circuit(x: Tensor) -> Tensor:
        u = torch.eye(d, dtype=dtype, device=device)
        for gate, qubit in zip(x, places, strict=True):
            u = gate @ u.reshape(2**qubit, 4, -1)
        return u.reshape(d, d)

    def answer(x: Tensor) -> Answer:
        fidelity = ((t.conj() * circuit(x)).sum().abs() / d).item() ** 2
        rows = [[k, qubit, qubit + 1] for k, qubit in enumerate(places)]
        names = ["gate", "first_qubit", "second_qubit"]
        return Answer(x, {"fidelity": fidelity}, {"circuit": (names, rows)})

    return Problem(
        lambda x: torch.view_as_real(circuit(x) - t).square().sum() / (2 * d),
        start(Stiefel(), gates, 4, 4, dtype=dtype, device=device),
        gtol=precision(dtype),
        curvature=gates / 4 + 0.25,
        answer=answer,
    )


def _unitary(matrix: Array, qubits: int | None) -> np.ndarray:
    rows, columns = matrix.shape
    sizes = [2**q for q in range(2, _MAX_QUBITS + 1)]
    if rows != columns or rows not in sizes:
        raise ValueError(
            f"target is {rows} × {columns}: it must be square, of size 4, 8, 16, ..., {sizes[-1]}"
        )
    if qubits not in (None, rows.bit_length() - 1):
        raise ValueError(f"qubits is {qubits}, but target is {rows} × {rows}: leave qubits out")
    matrix = dense(matrix, "target")
    error = abs(matrix.conj().T @ matrix - np.eye(rows)).max()
    if error > 1e-3:
        raise ValueError(f"target is not unitary: max|TᴴT − I| is {error:.1e}, and may be 1e-3")
    return matrix
