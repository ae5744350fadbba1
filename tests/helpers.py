"""Dense double-precision statements of what the library computes, to test it against."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from stiefel import Manifold
from stiefel.optim._step import guard

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


class UnitNorm(Manifold):
    """The sphere, as a user writes it for one point."""

    def project(self, x):
        return x / x.norm()

    def residual(self, x):
        return (x.norm() - 1).abs()

    def tangent(self, x, v):
        return v - x * (x * v).sum()

    def retract(self, x, v):
        return self.project(x + v)


class Conv1D(nn.Module):
    """As in Transformers, whose own class the integration's tests use."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.nf = outputs
        self.weight = nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


def exact(x):
    """A CPU copy in double precision, with a wide matrix turned tall."""
    x = x.detach().to("cpu", torch.complex128 if x.is_complex() else torch.float64, copy=True)
    return x.mH.resolve_conj() if x.shape[-2] < x.shape[-1] else x


def orthogonality_error(x):
    x = exact(x)
    return (x.mH @ x - torch.eye(x.shape[-1])).abs().max().item()


def guarantee(dtype):
    return 1e-5 if dtype.to_real() == torch.float32 else 1e-12


def dense_cayley(x, g, tau):
    """(I + τW/2)⁻¹(I − τW/2)X with W = GXᴴ − XGᴴ, for a tall X."""
    w = (g @ x.mH - x @ g.mH) * (tau / 2)
    eye = torch.eye(x.shape[-2])
    return torch.linalg.solve(eye + w, (eye - w) @ x)


def point(shape, dtype=torch.float64, device="cpu"):
    """An orthonormal leaf tensor that owes nothing to the library."""
    z = torch.randn(shape, dtype=torch.promote_types(dtype, torch.float64))
    q = torch.linalg.qr(z.mT).Q.mT if shape[-2] < shape[-1] else torch.linalg.qr(z).Q
    return q.to(device, dtype).contiguous().requires_grad_()


@contextmanager
def stable_form():
    """Every step takes the form that a long one falls back to, which projects the momentum."""
    propose = guard.propose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "propose", lambda plan, on: propose(plan._replace(careful=True), on))
        patch.setattr(guard, "_accepted", lambda proposal, _: proposal)
        yield


def torchrun(script, *arguments, processes=2):
    """The output of a script run as processes that talk on the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [*launcher, *address, script, *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
