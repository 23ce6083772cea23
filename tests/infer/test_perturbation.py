import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Normal, StudentT

from bayesnets.infer.methods.epistemic.perturbation import Perturbation, shift_of
from bayesnets.model.inputs import Batch
from bayesnets.model.observation import Observation


def perturbation(by_content, salt=0.3):
    return Perturbation(torch.tensor(salt, dtype=torch.float64), by_content, torch.tensor(1.0))


def target_noise(perturbation, x, y, z):
    """With unit scale and no residual, the location's gradient is the noise itself."""
    loc = y.clone().requires_grad_()
    batch = Batch(x, y, torch.ones(len(y)), torch.arange(len(y)))
    seen = Observation(Normal(loc, 1.0), y)
    terms = perturbation.log_likelihood(seen.by_row(), seen, batch, z)
    return torch.autograd.grad(terms.sum(), loc)[0]


@pytest.mark.parametrize("by_content", [False, True])
@pytest.mark.parametrize("salt", [0.0, 0.3, 0.97])
def test_rows_get_unrelated_unit_vectors(by_content, salt):
    x = torch.linspace(-1, 1, 5000)[:, None]  # close together, and in order
    noise = [target_noise(perturbation(by_content, salt), x, 0 * x[:, 0], z) for z in torch.eye(8)]
    vectors = torch.stack(noise, 1)
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(5000))
    columns = torch.cat([vectors[1:], vectors[:-1], x[1:], torch.ones(4999, 1)], 1)
    columns = columns / columns.norm(dim=0)
    assert (columns.T @ columns - torch.eye(18)).abs().max() < 4.5 / 5000**0.5


@given(st.integers(0, 2**31), st.integers(1, 9), st.integers(0, 3))
def test_a_streamed_rows_noise_ignores_its_batch_and_its_padding(seed, rows, padding):
    generator = torch.Generator().manual_seed(seed)
    tokens, y = torch.randint(1, 50, (9, 6), generator=generator), torch.zeros(9)
    z, some = torch.randn(4, generator=generator), torch.randperm(9, generator=generator)[:rows]
    padded = torch.nn.functional.pad(tokens[some], (0, padding))
    whole = target_noise(perturbation(True), {"tokens": tokens}, y, z)
    part = target_noise(perturbation(True), {"tokens": padded}, y[some], z)
    torch.testing.assert_close(part, whole[some], atol=1e-4, rtol=0)


def test_a_shift_moves_the_locations_gradient_and_spares_the_scales():
    loc, scale = torch.tensor([0.2], requires_grad=True), torch.tensor([2.0], requires_grad=True)
    seen = Observation(StudentT(4.0, loc, scale), torch.tensor([1.0]))
    total = seen.by_row() + shift_of(seen, torch.tensor([0.7]))
    by_loc, by_scale = torch.autograd.grad(total.sum(), [loc, scale])

    def log_pdf(y, loc=0.2, scale=2.0):
        return stats.t.logpdf(y, 4, loc, scale)

    assert total.item() == pytest.approx(log_pdf(1))
    assert by_loc.item() == pytest.approx((log_pdf(2.4, 0.201) - log_pdf(2.4, 0.199)) / 0.002, 1e-4)
    slope = (log_pdf(1, scale=2.001) - log_pdf(1, scale=1.999)) / 0.002
    assert by_scale.item() == pytest.approx(slope, 1e-4)
