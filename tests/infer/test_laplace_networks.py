"""Laplace on networks: what its uncertainty does, and which architectures and sizes it takes."""

import copy
import warnings

import numpy as np
import pyro
import pytest
import torch
from scipy import special
from sklearn.datasets import make_blobs
from torch import nn

import bayesnets as bn
from bayesnets.infer.methods.laplace import Laplace
from bayesnets.posterior import prediction
from tests.infer.test_laplace import fit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trained(net, loss, steps=400):
    optimiser = torch.optim.Adam(net.parameters(), 0.02, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()
    return net


def test_epistemic_shrinks_with_data_and_grows_with_distance():
    def parts(n):
        x = 4 * torch.rand(n, 1) - 2
        y = (2 * x).sin() + 0.2 * torch.randn(n, 1)
        model = bn.BNN(bn.nn.MLP(1, (20,), 1), bn.nn.Gaussian())
        posterior = bn.fit(model, x, y, method="laplace", seed=0)
        inside = bn.analysis.decompose(posterior.predict(torch.linspace(-1.8, 1.8, 30)[:, None]))
        far = bn.analysis.decompose(posterior.predict([[-5.0], [5.0]]))
        assert far.epistemic.min() > 20 * inside.epistemic.mean()
        return inside.mean()

    few, many = parts(60), parts(600)
    assert 5 < few.epistemic / many.epistemic < 20
    assert float(few.aleatoric) == pytest.approx(0.04, rel=0.4)
    assert float(many.aleatoric) == pytest.approx(0.04, rel=0.15)


def test_aleatoric_follows_heteroscedastic_noise():
    x, grid = 4 * torch.rand(600, 1) - 2, torch.linspace(-1.8, 1.8, 10)[:, None]
    y = x.sin() + 0.2 * (0.6 * x).exp() * torch.randn(600, 1)
    net = bn.nn.MLP(1, (16,), 2)
    trained(net, lambda: bn.nn.heteroscedastic_loss(net(x), y))
    model = bn.BNN(net, bn.nn.HeteroscedasticGaussian())
    parts = bn.analysis.decompose(
        bn.fit(model, x, y, method="laplace", init="trained", seed=0).predict(grid)
    )
    np.testing.assert_allclose(np.sqrt(parts.aleatoric), 0.2 * (0.6 * grid[:, 0]).exp(), rtol=0.2)


@pytest.mark.parametrize("width", [16, 60])
def test_a_trained_classifier_keeps_its_accuracy(width):
    labels = torch.arange(600) % 3
    x = 2 * torch.stack([(2.1 * labels).cos(), (2.1 * labels).sin()], 1) + torch.randn(600, 2)
    net = bn.nn.MLP(2, (width, width), 3)
    trained(net, lambda: nn.functional.cross_entropy(net(x[:300]), labels[:300]), 40)
    model = bn.BNN(net, bn.nn.Categorical())
    posterior = bn.fit(model, x[:300], labels[:300], method="laplace", init="trained", seed=0)
    assert len(posterior.draws) == {16: 6, 60: 2}[width]  # all weights, or the last layer
    pred, own = posterior.predict(x[300:]), net(x[300:]).detach()
    assert (pred.probs.argmax(1) == own.argmax(1).numpy()).mean() > 0.98
    if width == 60:  # with all weights uncertain, a classifier is underconfident
        loss = nn.functional.cross_entropy(own, labels[300:])
        assert -pred.log_prob(labels[300:]).mean() < loss + 0.05
    inside, far = (bn.analysis.decompose(posterior.predict(s * x)).epistemic for s in (1, 20))
    assert far.mean() > 2 * inside.mean()


class Recurrent(nn.Module):
    def __init__(self, vocabulary=7):
        super().__init__()
        self.head, self.embedding = nn.Linear(3, 7), nn.Embedding(vocabulary, 3)
        self.lstm = nn.LSTM(3, 3, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.block = nn.TransformerEncoderLayer(4, 2, 5, batch_first=True, activation="gelu")
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens)).mean(1))


class Cube(torch.autograd.Function):
    """Has neither a forward mode nor a rule for vmap."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Custom(nn.Linear):
    def forward(self, x):
        return Cube.apply(super().forward(x))


def convolutional():
    net = nn.Sequential(
        nn.Conv2d(1, 2, 2),
        nn.BatchNorm2d(2),
        nn.SiLU(inplace=True),
        nn.Conv2d(2, 2, 2, groups=2),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(8, 7),
    )
    net[1].running_var.fill_(0.3)
    net[0].bias.requires_grad_(False)
    return net


ARCHITECTURES = {
    "convolutional": (convolutional, lambda: torch.randn(6, 1, 4, 4)),
    "recurrent": (Recurrent, lambda: torch.randint(7, (6, 4))),
    "attention": (Attending, lambda: torch.randint(7, (6, 4))),
    "custom": (lambda: Custom(2, 7), lambda: torch.randn(6, 2)),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_curvature_and_draws_follow_the_jacobian(name, tmp_path):
    make, rows = ARCHITECTURES[name]
    net, x, y = make(), rows(), torch.arange(6)
    before, model = (
        copy.deepcopy(net).eval(),
        bn.BNN(net, bn.nn.Categorical(), bn.nn.NormalPrior(1.0)),
    )
    weights = {n: value for n, value in before.named_parameters() if value.requires_grad}
    logits = before(x).log_softmax(-1)
    gradients = [
        torch.autograd.grad(v, weights.values(), retain_graph=True) for v in logits.flatten()
    ]
    jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in gradients])
    exact = (jacobian.T * logits.exp().flatten() @ jacobian).detach() + torch.eye(jacobian.shape[1])

    for structure, expected in [("full", exact.inverse()), ("diagonal", (1 / exact.diag()).diag())]:
        covariance = fit(model, x, y, init="trained", structure=structure)[2]
        np.testing.assert_allclose(covariance, expected, atol=2e-4)

    posterior = fit(model, x, y, init="trained", structure="kronecker", draws=4)[0]
    assert list(posterior.draws) == list(weights)
    offsets = torch.cat([(posterior.draws[n] - w).flatten(1) for n, w in weights.items()], 1)
    expected = (logits + (offsets @ jacobian.T).reshape(4, 6, 7)).detach()
    posterior.save(tmp_path / "laplace.nc")
    loaded = bn.Posterior.load(tmp_path / "laplace.nc", bn.BNN(make(), bn.nn.Categorical()))
    with warnings.catch_warnings(), torch.inference_mode():
        warnings.simplefilter("error")
        for each in (posterior, loaded):
            np.testing.assert_allclose(each.predict(x).arrays["logits"], expected, atol=2e-4)
    assert net.training
    assert torch.backends.mkldnn.enabled
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_training_under_batch_norm_then_a_warm_start():
    x = torch.randn(40, 2) + 3
    y = x[:, 0] - x[:, 1]
    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model = bn.BNN(net, bn.nn.Gaussian(0.1))
    first = bn.fit(model, x, y, method=Laplace(steps=100, lr=0.1, draws=10), seed=0)
    np.testing.assert_allclose(first.predict(x).mean, y, atol=0.1)
    second = bn.fit(model, x, y, method=Laplace(steps=0, draws=10), init=first, seed=1)
    np.testing.assert_allclose(second.predict(x).mean, y, atol=0.1)


def test_hierarchical_weights_are_linearised_in_their_log_scale():
    x = torch.randn(50, 2)
    y = x[:, 0] + 0.3 * torch.randn(50)
    model = bn.BNN(nn.Linear(2, 1, bias=False), bn.nn.Gaussian(0.3), bn.nn.HierarchicalPrior())
    pred = bn.fit(model, x, y, method=Laplace(steps=100, lr=0.1), seed=0).predict(torch.eye(2))
    least_squares = 0.3 * (x.T @ x).inverse().diag().sqrt()
    np.testing.assert_allclose(pred.arrays["loc"].std(0), least_squares, rtol=0.1)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.variance, self.body = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(2, 4)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return torch.cat([self.mean(hidden), self.variance(hidden)], 1)


def test_the_last_layer_is_every_head_whatever_the_order_of_declaration():
    model, x = bn.BNN(TwoHeads(), bn.nn.HeteroscedasticGaussian()), torch.randn(9, 2)
    last = fit(model, x, x[:, 0], init="trained", weights="last")[0]
    assert list(last.draws) == ["mean.weight", "mean.bias", "variance.weight", "variance.bias"]
    torch.testing.assert_close(last.points["body.weight"], model.net.body.weight.detach())
    assert list(fit(model, x, x[:, 0], init="trained", weights=["*.bias"])[0].draws) == [
        "mean.bias",
        "variance.bias",
        "body.bias",
    ]


def test_a_large_recurrent_network_defaults_to_its_last_layer():
    model, x = bn.BNN(Recurrent(1000), bn.nn.Categorical()), torch.randint(1000, (6, 4))
    posterior = fit(model, x, torch.arange(6), init="trained")[0]
    assert list(posterior.draws) == ["head.weight", "head.bias"]
    assert posterior.predict(x).arrays["logits"].std(0).min() > 0


class WithLevels(nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.levels, self.body = nn.Embedding(levels, 8), bn.nn.MLP(11, (64, 64), 1)

    def forward(self, x):
        return self.body(torch.cat([x[:, :3], self.levels(x[:, 3].long())], 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bn.BNN(bn.nn.MLP(4, (64, 64), 2), bn.nn.GaussianMixture()),
        lambda: bn.BNN(bn.nn.MLP(4, (64, 64), 2), bn.nn.GammaMixture()),
        lambda: bn.BNN(WithLevels(3), bn.nn.Gaussian()),
    ],
    ids=["Gaussian mixture", "Gamma mixture", "embedding"],
)
def test_a_medium_regression_covers_the_true_mean(make):
    rng = np.random.default_rng(1)
    x = np.c_[rng.normal(size=(1500, 3)), rng.integers(3, size=1500)].astype(np.float32)
    truth = np.exp(np.sin(2 * x[:, 0]) / 2 + x[:, 1] * np.tanh(x[:, 2]) / 4 + x[:, 3] / 10)
    y = truth * rng.gamma(8, 1 / 8, len(x))
    posterior = bn.fit(make(), x[:500], y[:500], method="laplace", seed=0, progress=False)
    lower, upper = posterior.predict(x[500:]).mean_interval(0.9)
    assert np.mean((lower <= truth[500:]) & (truth[500:] <= upper)) == pytest.approx(0.9, abs=0.1)


def test_an_embedding_too_large_for_its_rows_is_held_and_the_other_layers_are_not():
    model, x = bn.BNN(WithLevels(20_000), bn.nn.Gaussian(1.0)), torch.rand(500, 4)
    posterior = bn.fit(model, x, x[:, 0], method="laplace", init="trained", seed=0)
    assert list(posterior.draws) == [f"body.{n}" for n, _ in model.net.body.named_parameters()]


@pytest.mark.parametrize(
    ("prior", "linearised"), [(bn.nn.NormalPrior(), False), (bn.nn.HierarchicalPrior(), True)]
)
def test_hidden_layers_whose_draws_would_be_vague_are_held(prior, linearised):
    net = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 1))
    model, x = bn.BNN(net, bn.nn.Gaussian(1.0), prior), torch.rand(9, 4)
    posterior = bn.fit(model, x, x[:, 0], method=Laplace(linearised=linearised, steps=5), seed=0)
    assert {name[0] for name in posterior.draws if not name.endswith(".scale")} == {"2"}


def test_a_penalty_on_too_many_weights_holds_only_those():
    class Smooth(WithLevels):
        def forward(self, x):
            pyro.factor("smooth", -self.levels.weight.diff(dim=0).square().sum())
            return super().forward(x)

    model, x = bn.BNN(Smooth(300), bn.nn.Gaussian(1.0)), torch.rand(9, 4)
    posterior = bn.fit(model, x, x[:, 0], method=Laplace(steps=5), seed=0)
    assert list(posterior.draws) == [f"body.{n}" for n, _ in model.net.body.named_parameters()]


def test_a_recurrent_regression_defaults_to_its_last_layer():
    model, x = bn.BNN(Recurrent(1000), bn.nn.Gaussian(1.0)), torch.randint(1000, (6, 4))
    posterior = fit(model, x, torch.randn(6, 7), init="trained")[0]
    assert list(posterior.draws) == ["head.weight", "head.bias"]


@pytest.mark.parametrize("linearised", [True, False])
def test_a_last_layer_runs_the_base_once_per_row(monkeypatch, linearised):
    net = nn.Sequential(nn.Linear(2, 500), nn.Tanh(), nn.Linear(500, 4), nn.Linear(4, 2))
    x, model = torch.randn(50, 2), bn.BNN(net, bn.nn.Categorical())
    options = {"weights": "last", "draws": 100, "linearised": linearised}
    posterior = fit(model, x, x[:, 0] > 0, init="trained", **options)[0]
    monkeypatch.setattr(prediction, "_ACTIVATIONS", 2**13)
    seen = []
    net[0].register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
    posterior.predict(x)
    assert 50 <= sum(seen) <= 55  # five rows measure the activations


@pytest.mark.parametrize("linearised", [True, False])
def test_results_do_not_depend_on_chunks(monkeypatch, linearised):
    monkeypatch.setattr("bayesnets.infer.collect.MOST_STORED", 0)
    x = torch.randn(23, 2)
    model = bn.BNN(bn.nn.MLP(2, (5,), 2), bn.nn.HeteroscedasticGaussian())

    def predicted():
        options = {"structure": "kronecker", "draws": 7, "linearised": linearised}
        return fit(model, x, x[:, 0], init="trained", **options)[0].predict(x).arrays

    whole = predicted()
    monkeypatch.setattr("bayesnets.infer.methods.laplace.curvature._ACTIVATIONS", 20)
    monkeypatch.setattr("bayesnets.posterior.draws._AT_ONCE", 1)
    monkeypatch.setattr(prediction, "_VALUES", 90)
    monkeypatch.setattr(prediction, "_SHARED", 20)
    for name, value in predicted().items():
        np.testing.assert_allclose(value, whole[name], rtol=1e-3, atol=1e-3)


def test_a_few_rows_do_not_wash_out_a_classifier_trained_on_many():
    net, x = nn.Linear(30, 200), torch.randn(240, 30)
    nn.init.normal_(net.weight)
    model, y = bn.BNN(net, bn.nn.Categorical()), net(x).argmax(1)

    def agreement(tune):
        method = Laplace(tune=tune, draws=100)
        posterior = bn.fit(model, x[:40], y[:40], method=method, init="trained", seed=0)
        return np.mean(posterior.predict(x[40:]).probs.argmax(1) == y[40:].numpy())

    assert agreement(True) < 0.2
    with pytest.warns(UserWarning, match="wash out"):
        assert agreement(None) > 0.8


@pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
def test_a_network_that_is_rightly_sure_stays_sure():
    x, y = map(torch.tensor, make_blobs(400, 5, centers=4, center_box=(-4, 4), random_state=0))
    x, net = x.float() / 3, bn.nn.MLP(5, (32,), 4)
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[:100]), y[:100]).backward()
        optimiser.step()

    def gap(tune):
        model, method = bn.BNN(net, bn.nn.Categorical()), Laplace(tune=tune, draws=200)
        posterior = bn.fit(model, x[:100], y[:100], method=method, init="trained", seed=0)
        return bn.analysis.ece(posterior.predict(x[100:]), y[100:])

    assert max(gap(None), gap(True)) < 0.06


@pytest.mark.filterwarnings("ignore:The prior that maximises")
def test_a_thousand_classes_stay_compact(tmp_path):
    net, x = nn.Linear(200, 1000), torch.randn(30, 200)
    model, y = bn.BNN(net, bn.nn.Categorical()), torch.arange(30)
    posterior = bn.fit(model, x, y, method="laplace", init="trained", seed=0)
    posterior.save(tmp_path / "laplace.nc")
    assert (tmp_path / "laplace.nc").stat().st_size < 12e6  # a table of the draws takes 80 MB
    logits = bn.Posterior.load(tmp_path / "laplace.nc", model).predict(x, draws=4).arrays["logits"]
    np.testing.assert_allclose(logits, posterior.predict(x, draws=4).arrays["logits"], atol=1e-4)
    np.testing.assert_allclose(logits.mean(0), net(x).log_softmax(-1).detach(), atol=1e-4)
    with pytest.raises(MemoryError, match="structure='kronecker'"):
        bn.fit(
            model,
            x.repeat(9, 1),
            y.repeat(9),
            method=Laplace(structure="full", curvature="gauss-newton"),
        )


@pytest.mark.parametrize("rows", [600, 15_000], ids=["tuned", "with rows to spare"])
def test_a_medium_classifier_covers_the_true_probability(rows):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows + 1000, 8)).astype(np.float32)
    truth = special.expit(x @ np.linspace(-1, 1, 8))
    y = (rng.random(len(x)) < truth).astype(np.float32)
    model, truth = bn.BNN(bn.nn.MLP(8, (64, 64), 1), bn.nn.Bernoulli()), truth[rows:]
    pred = bn.fit(model, x[:rows], y[:rows], method="laplace", seed=0).predict(x[rows:])
    lower, upper = pred.mean_interval(0.9)
    assert np.mean((lower <= truth) & (truth <= upper)) > 0.8
    assert pred.draw_means.var(0).mean() < 4 * np.mean((pred.mean - truth) ** 2)
