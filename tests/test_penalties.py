import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stiefel import L1, L21, Box, Max

PENALTIES = [L1(0.7), L21(0.7), L21(0.7, dim=-2)]
DTYPES = [torch.float64, torch.complex128]


@given(
    st.sampled_from([Max(None, 0.7), Box(-0.5, 1), Box(upper=0)]),
    st.floats(0.1, 3),
    st.integers(0, 1000),
)
def test_the_other_proximal_maps_minimise_theirs(term, step, seed):
    torch.manual_seed(seed)
    x = torch.randn(4, 3, dtype=torch.float64)
    y = term.prox(x, step)
    costs = [
        step * term.value(z) + (z - x).square().sum() / 2
        for z in (y, x, *(y + 1e-4 * torch.randn(20, 4, 3)), y + 1e-4, y - 1e-4)
    ]
    assert costs[0] <= min(costs) + 1e-14 < math.inf


def test_sums_and_functions_of_the_unknowns():
    x, y = torch.tensor([3.0, -4.0]), torch.tensor([1.0, 2.0])
    terms = [L1(2), L21(1, of=torch.sub), Max(torch.mul, 10), Box(-4)]
    assert sum(terms)(x, y).item() == pytest.approx(20 + 40**0.5 + 30)
    assert (L1(1) + Box(0))(x) == math.inf
    with pytest.raises(TypeError, match="put the rest in fun"):
        L1(1) + torch.sum
    for bounds, message in (((), "needs a lower"), ((1, 0), "no number lies"), ((1j,), "no order")):
        with pytest.raises(ValueError, match=message):
            Box(*bounds)


def test_values_and_thresholds(device):
    x = torch.tensor([[3.0, -4.0], [0.0, 0.5]], device=device)
    assert [h(x).item() for h in (L1(2), L21(2))] == [15, 11]
    assert L1(2).prox(x, 0.5).tolist() == [[2, -3], [0, 0]]
    torch.testing.assert_close(L21(2.5).prox(x), x.new_tensor([[1.5, -2], [0, 0]]))
    torch.testing.assert_close(
        L1(2.5).prox(torch.view_as_complex(x)).cpu(), torch.tensor([1.5 - 2j, 0])
    )


@given(st.sampled_from(PENALTIES), st.sampled_from(DTYPES), st.floats(0, 3), st.integers(0, 1000))
def test_prox_minimises_its_objective(device, penalty, dtype, step, seed):
    torch.manual_seed(seed)
    x = torch.randn(2, 4, 3, dtype=dtype, device=device)
    x[0, 0] = 0

    def cost(y):
        return step * penalty(y) + (y - x).abs().square().sum() / 2

    y = penalty.prox(x, step)
    for other in (x, 0 * x, 0.999 * y, 1.001 * y, y + 1e-4 * torch.randn_like(x)):
        assert cost(y) <= cost(other) + 1e-14


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("penalty", PENALTIES, ids=repr)
def test_the_derivative_and_the_subgradient_match_prox(penalty, dtype, device):
    x, v = torch.randn(2, 6, 2, dtype=dtype, device=device)
    difference = (penalty.prox(x + 1e-6 * v, 1.5) - penalty.prox(x - 1e-6 * v, 1.5)) / 2e-6
    torch.testing.assert_close(penalty._prox_derivative(x, 1.5)[0](v), difference)
    torch.testing.assert_close(penalty._subgradient(x, 1.5), (x - penalty.prox(x, 1.5)) / 1.5)


@pytest.mark.parametrize("kind", [L1, L21])
def test_bad_numbers_are_refused(kind):
    for weight in (-1, math.nan, math.inf):
        with pytest.raises(ValueError, match="finite and at least 0"):
            kind(weight)
    with pytest.raises(TypeError, match="one number"):
        kind(torch.ones(3) if kind is L21 else "heavy")
    with pytest.raises(ValueError, match="step must be at least 0"):
        kind(1).prox(torch.ones(3), -1)
