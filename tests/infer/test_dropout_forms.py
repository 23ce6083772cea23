"""Under method="dropout", every form of dropout has the distribution that torch trains with."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bayesnets as bn
from bayesnets.infer import Dropout
from bayesnets.io import files
from bayesnets.model import dropouts
from tests.model.networks import Calls, quietly, state_of
from tests.problems import fit, seeded

X = seeded(torch.randn, 6, 8) + 1
Y, DRAWS = X[:, 0], 4000


class Guarded(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3) if self.training else x


class Attention(nn.Module):
    def forward(self, x):
        rate, x = 0.3 if self.training else 0.0, x.view(-1, 2, 2, 2)
        shared = x[:, :1]
        return F.scaled_dot_product_attention(x, shared, shared, dropout_p=rate, enable_gqa=True)


def shaped(layer, *shape):
    return nn.Sequential(nn.Unflatten(1, shape), layer)


def on_steps(layer, call=lambda layer, x: layer(x)[0]):
    def forward(self, x):
        return call(self.layer, x.view(-1, 2, 4).transpose(0, 1)).transpose(0, 1)

    return Calls(forward, layer=layer)


def discarding(_, x):
    x = x + 0
    F.dropout(x, 0.3, inplace=True)
    return x


FORMS = {
    **{
        f"{kind.__name__} at rank {rank}": lambda kind=kind, shape=shape: shaped(kind(0.3), *shape)
        for rank, shape in enumerate([(8,), (2, 4), (2, 2, 2), (2, 1, 2, 2)], 2)
        for kind in (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.FeatureAlphaDropout)
        if kind is not nn.Dropout1d or rank < 4
    },
    "alpha": lambda: nn.AlphaDropout(0.3),
    "in place": lambda: nn.Dropout(0.3, inplace=True),
    "result unused": lambda: Calls(discarding),
    "keywords": lambda: Calls(lambda _, x: torch.dropout(input=x, p=0.3, train=True)),
    "feature_dropout": lambda: shaped(
        Calls(lambda _, x: torch.feature_dropout(x, 0.3, True)), 2, 4
    ),
    "alpha_dropout_": lambda: Calls(lambda _, x: torch.alpha_dropout_(x + 0, 0.3, True)),
    "off on purpose": lambda: Calls(lambda _, x: F.dropout(F.dropout(x, 0.8, False), 0.2)),
    "guarded": lambda: nn.Sequential(Guarded(), nn.Dropout(0.02)),
    "squeezed": lambda: nn.Sequential(nn.Dropout(0.3), Calls(lambda _, x: x.squeeze().cumsum(1))),
    "flag read elsewhere": lambda: Calls(lambda self, x: F.dropout(x, 0.3, self.training)),
    "dot product": Attention,
    **{
        f"attention, need_weights={need}": lambda need=need: on_steps(
            nn.MultiheadAttention(4, 2, 0.3), lambda layer, x: layer(x, x, x, need_weights=need)[0]
        )
        for need in (True, False)
    },
    "transformer": lambda: on_steps(nn.TransformerEncoderLayer(4, 2, 8, 0.3), lambda f, x: f(x)),
    "lstm": lambda: on_steps(nn.LSTM(4, 3, 3, dropout=0.3, bidirectional=True, proj_size=2)),
    "gru": lambda: on_steps(nn.GRU(4, 4, 2, dropout=0.3)),
    "rnn": lambda: on_steps(nn.RNN(4, 4, 2, dropout=0.3, bias=False)),
}
ONE_AT_A_TIME = "lstm", "gru", "rnn", "feature_dropout", "alpha_dropout_"


def around(make):
    return seeded(lambda: nn.Sequential(make(), nn.Flatten(), nn.Linear(8, 8)))


def fitted(net, **options):
    model = bn.BNN(net, bn.nn.Gaussian(0.5))
    return fit(model, X, X, method=Dropout(steps=2, **options), init="trained")


@pytest.mark.filterwarnings("ignore:dropout.d. Received", "ignore:.*oneDNN")
@pytest.mark.parametrize("name", FORMS)
def test_draws_have_the_mean_and_covariance_of_torchs_training_mode(name):
    net = around(FORMS[name])
    before, count = state_of(net), 500 if name in ONE_AT_A_TIME else DRAWS
    posterior = fitted(net, draws=count)
    found = posterior.predict(X[:1]).draw_means[:, 0]
    assert posterior.binding.model_for(X).is_direct or name in ("feature_dropout", "alpha_dropout_")
    assert state_of(net) == before
    expected = seeded(net, X[:1].repeat(10 * DRAWS, 1)).detach().numpy()
    spread = expected.std(0).max()
    np.testing.assert_allclose(found.mean(0), expected.mean(0), atol=4 * spread / count**0.5)
    np.testing.assert_allclose(np.cov(found.T), np.cov(expected.T), atol=6 * spread**2 / count**0.5)


@pytest.mark.parametrize("name", ["guarded", "transformer", "gru", "alpha"])
def test_hidden_dropout_trains_and_survives_a_file(name, tmp_path):
    model = bn.BNN(around(FORMS[name]), bn.nn.Gaussian())
    posterior = fit(model, X, X, method=Dropout(steps=3, draws=4, batch_size=5))
    posterior.save(tmp_path / "dropout.nc")
    loaded = bn.Posterior.load(tmp_path / "dropout.nc", model)
    np.testing.assert_array_equal(loaded.predict(X).draw_means, posterior.predict(X).draw_means)


def test_masks_without_training_flags_are_numbered_as_in_evaluation_mode():
    net = around(FORMS["guarded"])
    result = fitted(net).binding.result
    mask = result.draws["dropout.1"]
    earlier = dataclasses.replace(
        result, constants={}, draws=type(result.draws)(100, {"dropout.0": mask})
    )
    found = bn.Posterior(bn.BNN(net, bn.nn.Gaussian(0.5)), earlier).predict(X).draw_means
    np.testing.assert_allclose(found, net[2](X * mask).detach(), atol=1e-5)


def test_packed_sequences_pass_through_the_same_layers():
    layer = seeded(nn.LSTM, 2, 3, 3, dropout=0.3, bidirectional=True).eval()
    packed = pack_padded_sequence(X.view(4, 6, 2), [4, 4, 3, 2, 1, 1])
    states = [torch.zeros(6, 6, 3)] * 2
    options = packed.batch_sizes, states, layer._flat_weights, True, 3, 0.3, True, True
    output, *finals = dropouts.recurrent(lambda x, _: x, torch.lstm, packed.data, *options)
    expected, expected_finals = layer(packed)
    torch.testing.assert_close([output, *finals], [expected.data, *expected_finals])

    def call(layer, x):
        return pad_packed_sequence(layer(pack_padded_sequence(x, [2] * x.shape[1]))[0])[0]

    net = around(lambda: on_steps(nn.GRU(4, 4, 2, dropout=0.3), call))
    assert fitted(net, draws=5).predict(X).draw_means.std(0).min() > 0


class Mixed(nn.Module):
    def forward(self, x):
        return F.dropout(2 * x, 0.3) if self.training else x


class OwnCoins(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > 0.3) / 0.7 if self.training else x


@pytest.mark.parametrize("make", [Mixed, OwnCoins, lambda: quietly(torch.jit.script, Guarded())])
def test_dropout_that_stays_off_is_named(make):
    with pytest.warns(UserWarning, match=r"dropout in '0.0' \(\w+\) stays off"):
        fitted(around(lambda: nn.Sequential(make(), nn.Dropout(0.1))).eval())


def test_dropout_behind_the_flag_is_no_cause_for_a_warning():
    with warnings.catch_warnings(action="error"):
        fit(bn.BNN(around(Guarded), bn.nn.Gaussian()), X, X, method=bn.infer.MAP(steps=2))


def test_a_checkpoint_that_left_hidden_dropout_off_resumes_so_and_warns(tmp_path):
    path, net = tmp_path / "fit.nc", around(FORMS["guarded"])
    model, options = bn.BNN(net, bn.nn.Gaussian()), {"method": Dropout(steps=2), "checkpoint": path}
    assert "dropout.1" in fit(model, X, X, **options).draws
    groups, identity = files.read(path, "checkpoint")
    files.write(path, "checkpoint", groups, {k: v for k, v in identity.items() if k != "probes"})
    for _ in range(2):
        with pytest.warns(UserWarning, match="goes on so") as caught:
            assert "dropout.1" not in bn.fit(model, X, X, **options).draws
        assert caught[0].filename == __file__
