import pytest
import torch
from scipy.spatial.transform import Rotation

import stiefel
from stiefel import SpecialOrthogonal

SO = SpecialOrthogonal()


def test_random_rotations_are_uniform(device):
    x = SO.random(4000, 3, 3, dtype=torch.float64, device=device)
    torch.testing.assert_close(x.det(), torch.ones_like(x.det()))
    trace = x.diagonal(dim1=-2, dim2=-1).sum(-1)
    # The moments of the trace under Haar measure on SO(3). On O(3), the third is zero.
    assert [(trace**k).mean().item() for k in (1, 2, 3)] == pytest.approx([0, 1, 1], abs=0.2)


def test_project_gives_the_nearest_rotation(device):
    z = torch.randn(8, 3, 3, dtype=torch.float64, device=device)
    assert z.det().min() < 0 < z.det().max()
    for a, y in zip(z.cpu(), SO.project(z).cpu(), strict=True):
        expected = Rotation.align_vectors(a.T.numpy(), torch.eye(3).numpy())[0].as_matrix()
        torch.testing.assert_close(y, torch.from_numpy(expected))


def test_a_reflection_is_off_the_manifold(device):
    x = torch.eye(3, device=device).flip(0).requires_grad_()
    assert SO.residual(x) == 2
    with pytest.raises(ValueError, match="determinant is negative"):
        stiefel.RiemannianSGD([x], 0.1, manifold=SO).step(loss=x.sum())


def test_what_is_no_rotation_is_refused():
    with pytest.raises(ValueError, match="a rotation is square"):
        SO.random(4, 3)
    with pytest.raises(TypeError, match="unitary"):
        SO.random(3, 3, dtype=torch.complex64)
    with pytest.raises(ValueError, match="determinant 1"):
        SO.random(3, 3, det=-1)
    with pytest.raises(ValueError, match="NaN"):
        SO.project(torch.full((3, 3), torch.nan))
