import pytest
import scipy.linalg
import torch

import stiefel
from stiefel import Grassmann


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_geodesic_turns_by_the_singular_values(dtype, device):
    m = Grassmann("exp")
    x = m.random(7, 3, dtype=dtype, device=device)
    v = m.tangent(x, 0.2 * torch.randn_like(x))
    assert (x.mH @ v).abs().max() < 1e-15
    angles = scipy.linalg.subspace_angles(x.cpu().numpy(), m.retract(x, v).cpu().numpy())
    assert angles == pytest.approx(torch.linalg.svdvals(v).tolist())


def test_it_has_no_choice_of_metric():
    assert repr(Grassmann()) == "Grassmann(retraction='cayley')"
    assert Grassmann() == Grassmann() != stiefel.Stiefel(metric="euclidean")
    with pytest.raises(TypeError, match="metric"):
        Grassmann(metric="canonical")


def test_minimize_warns_of_an_objective_that_depends_on_the_basis(device):
    x, target = Grassmann().random(2, 6, 2, device=device)
    with pytest.warns(UserWarning, match="depends on the basis") as caught:
        stiefel.minimize(lambda y: (y - target).square().sum(), x, Grassmann(), max_iter=2)
    assert caught[0].filename == __file__
