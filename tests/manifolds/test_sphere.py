import pytest
import torch

import stiefel
from stiefel import Sphere


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_project_normalises_vectors_of_any_length(dim, scale, device):
    z = torch.randn(2, 3, 4, device=device)
    torch.testing.assert_close(Sphere(dim).project(z * scale), z / z.norm(dim=dim, keepdim=True))


def test_a_zero_vector_projects_to_some_point(device):
    x = Sphere().project(torch.tensor([[0.0, 0, 0, 0], [0, 2, 0, 0]], device=device))
    assert x.tolist() == [[0.5] * 4, [0, 1, 0, 0]]


def test_adam_scales_each_vector_on_its_own(device):
    x = Sphere().random(2, 5, dtype=torch.float64, device=device)
    y = x.clone().requires_grad_()
    g = torch.randn_like(x) * x.new_tensor([[1e-3], [1e3]])
    stiefel.RiemannianAdam([y], lr=1e-3, manifold=Sphere()).step(grads=[g])
    assert (y - x).norm(dim=1).tolist() == pytest.approx([1e-3 * 5**0.5] * 2, rel=1e-3)


def test_inner_takes_complex_vectors_at_a_real_point(device):
    x = torch.tensor([[1.0, 0.0]], device=device)
    u = torch.tensor([[1j, 2 + 3j]], device=device)
    assert Sphere().inner(x, u, u).item() == pytest.approx(14)


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="one axis"):
        Sphere((0, 1))
    with pytest.raises(ValueError, match="no axis 3"):
        Sphere(3).random(4, 3)
    with pytest.raises(ValueError, match="needs entries"):
        Sphere().random(4, 0)
    with pytest.raises(ValueError, match="NaN"):
        Sphere().project(torch.tensor([1.0, torch.inf]))
    with pytest.raises(ValueError, match="shape of its point"):
        Sphere().tangent(Sphere().random(4, 3), torch.ones(3))
