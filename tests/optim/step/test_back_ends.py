"""The back ends of the step, against each other."""

import pytest
import torch

from stiefel import Stiefel
from stiefel.manifolds.base import geometry_of
from stiefel.optim._step.back_ends import propose
from stiefel.optim._step.composed import Composed
from stiefel.optim._step.fused import Fused
from stiefel.optim._step.operands import Operands
from stiefel.optim._step.plan import Plan
from tests.helpers import dense_cayley, exact, point

PLANS = {
    "dampened": Plan(0.005, "m", 0.9, 0.7),
    "nesterov": Plan(0.005, "m", 0.9, nesterov=True),
    "spectral": Plan(0.005, "m", 0.9, nesterov=True, direction="spectral"),
    "adaptive": Plan(0.005, "m", 0.9, 0.1, moments=("v", "peak"), beta2=0.9, eps=1e-8),
}


def operands(manifold, x, plan):
    moments = [x.real[..., :1, :1] * 0 for _ in plan.moments]
    state = [[t] for t in (x * 0, *moments)] if plan.momentum else []
    return Operands(geometry_of(manifold), [x.clone()], [], state)


def take(proposal):
    assert proposal.plan.careful or proposal.accepts([float(t) for t in proposal.probes])
    proposal.commit()


@pytest.mark.parametrize("retraction", ["cayley", "qr", "polar", "exp"])
@pytest.mark.parametrize("metric", ["canonical", "euclidean"])
@pytest.mark.parametrize("shape", [(9, 4), (5, 5), (2, 3, 8)])
@pytest.mark.parametrize("careful", [False, True])
def test_the_fused_step_is_the_composed_one(device, retraction, metric, shape, careful):
    manifold = Stiefel(retraction, metric)
    for plan in PLANS.values():
        x = point(shape, torch.complex128, device).detach()
        fused, composed = operands(manifold, x, plan), operands(manifold, x, plan)
        for _ in range(3):
            fused.g = composed.g = torch.randn_like(x)
            before = fused.x.clone()
            for proposal in Fused(plan._replace(careful=careful), fused), Composed(plan, composed):
                take(proposal)
            if retraction == "cayley" and not (careful or plan.nesterov):
                # Its transport is another, so it goes on from the composed step's momentum.
                lowered = composed.geometry.lower(composed.x, composed.state[0][0])
                gap = manifold.tangent(fused.x, fused.state[0][0]) - lowered
                assert gap.norm() < (fused.x - before).norm() * lowered.norm()
                fused.state[0][0].copy_(lowered)
        lifted = manifold.gradient(fused.x, fused.state[0][0])
        found = fused.x, lifted, fused.state[1:]
        expected = composed.x, composed.state[0][0], composed.state[1:]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


class Unfused(Stiefel):
    def retract(self, x, v):
        return super().retract(x, v)


@pytest.mark.parametrize("manifold", [Stiefel(), Stiefel(metric="euclidean"), Unfused()], ids=repr)
def test_a_given_direction_is_followed_whatever_the_metric(path, device, manifold):
    x = point((7, 3), device=device).detach()
    plan, move = Plan(0.1, direction="given"), torch.randn_like(x)
    made = operands(manifold, x, plan)
    made.gs = [move]
    take(propose(plan, made))
    y, d = exact(x), exact(move)
    torch.testing.assert_close(exact(made.xs[0]), dense_cayley(y, d - y @ (y.T @ d) / 2, 0.1))
