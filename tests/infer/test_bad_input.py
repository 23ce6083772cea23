"""Bad input is named before anything is compiled; untidy input gives what tidy input does."""

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayesnets as bn
from bayesnets.errors import ConvergenceWarning, DivergenceError
from bayesnets.infer import MAP, NUTS, SVI
from bayesnets.runtime.runner import Runner
from tests.model.models import normal, observe
from tests.problems import brief, fit, small_bnn, wavy

X, Y = wavy(30)
LABELS = np.arange(30) % 3


def spoiled(array, value, row=17):
    array = np.array(array, dtype=type(value))
    array[row] = value
    return array


def classifier():
    return small_bnn(bn.nn.Categorical(), 3)


def nothing_observed(x, y=None):
    normal("w", 2)


def column_in_a_plate(x, y=None):
    observe(dist.Normal(x @ normal("w", 2, 1), 1.0), x, y)


def by_group(x, y=None):
    observe(dist.Normal(normal("effect", 3)[x["group"]], 1.0), x["group"], y)


def unused_layer():
    layer = nn.Linear(2, 1)

    def model(x, y=None):
        pyro.param("weight", layer.weight)
        observe(dist.Normal(x @ layer.weight[0], 1.0), x, y)

    return model


def loader(*tensors):
    return DataLoader(TensorDataset(*map(torch.tensor, tensors)), batch_size=8)


BAD = {
    "x has NaN .* first in row 17": (small_bnn(), spoiled(X, np.nan), Y),
    "y has NaN or infinite": (small_bnn(), X, spoiled(Y, np.inf)),
    "as torch.float32": (small_bnn(), spoiled(X, 1e300), Y),
    "x has 30 rows, but y has 29": (small_bnn(), X, Y[1:]),
    "x is empty": (small_bnn(), X[:0], Y[:0]),
    "y is missing": (small_bnn(), X, None),
    "not numbers": (classifier(), X, np.array(list("abc") * 10)),
    "missing or not a number": (
        small_bnn(),
        pd.DataFrame({"a": pd.array([None] * 30, "Int64"), "b": Y}),
        Y,
    ),
    "masked values": (small_bnn(), np.ma.masked_greater(X, 1), Y),
    r"x is sparse.* toarray\(\)": (small_bnn(), sparse.csr_array(X), Y),
    r"x is sparse.* to_dense\(\)": (small_bnn(), torch.tensor(X).to_sparse(), Y),
    "y holds 3.0, which is out of range": (classifier(), X, spoiled(LABELS, 3)),
    "y holds -1.0": (classifier(), X, spoiled(LABELS, -1)),
    "y holds 1.5": (classifier(), X, spoiled(LABELS, 1.5)),
    "y holds 2.0": (small_bnn(bn.nn.Bernoulli()), X, LABELS),
    "y holds -2.0": (small_bnn(bn.nn.Poisson()), X, spoiled(LABELS, -2)),
    "two outputs per target": (small_bnn(bn.nn.HeteroscedasticGaussian()), X, Y),
    "one output per class": (small_bnn(bn.nn.Categorical()), X, LABELS),
    r"shape \(30, 2\), but y has shape \(30,\)": (small_bnn(outputs=2), X, Y),
    r"x, whose shape is \(30, 4\)": (small_bnn(), np.c_[X, X], Y),
    "no observed site": (nothing_observed, X, Y),
    r"shape \(30, 30\)": (column_in_a_plate, X, Y),
    "index that is out of range": (by_group, {"group": spoiled(LABELS, 3, row=1)}, Y),
    "must have one length": (small_bnn(), {"group": LABELS, "other": Y[1:]}, Y),
    "without calling its module": (unused_layer(), X, Y),
    "needs bn.BNN": (nn.Linear(2, 1), X, Y),
    "x has NaN": (small_bnn(), loader(spoiled(X, np.nan), Y), None),
    r"\(x, y\) pairs": (small_bnn(), loader(X), None),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_before_any_loop(message, monkeypatch):
    monkeypatch.delattr(Runner, "_run")
    with pytest.raises(ValueError, match=message):
        fit(*BAD[message], method="svi", engine="compiled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "bayes"}, "Unknown method 'bayes'.*'nuts'"),
        ({"engine": "jax"}, "engine must be"),
        ({"init": "pretrained"}, "init must be"),
        ({"seed": -1}, "seed must be"),
        ({"sample_weight": -np.ones(30)}, "no negative values"),
        ({"method": "nuts", "validation": (X, Y)}, "does not optimise"),
        ({"validation": (X, Y[1:])}, "y has 29"),
        ({"init": bn.Posterior.from_draws(by_group, {"effect": np.ones((2, 3))})}, "another model"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(small_bnn(), X, Y, **{"method": "map"} | options)


@pytest.mark.parametrize(
    "options",
    [{"steps": 1.5}, {"lr": 0}, {"lr": np.nan}, {"batch_size": 0}, {"draws": 1}, {"guide": "flow"}],
)
def test_bad_method_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SVI(**options)


@pytest.mark.parametrize("engine", ["eager", "compiled"])
@pytest.mark.parametrize("likelihood", [bn.nn.Gaussian(), bn.nn.Gaussian(1.0)], ids=repr)
def test_a_fit_that_diverges_says_so(engine, likelihood):
    with pytest.raises(DivergenceError, match="Lower lr"):
        fit(small_bnn(likelihood), X, Y, method=SVI(steps=20, lr=1e4), engine=engine)


@pytest.mark.parametrize(("method", "shift", "scale"), [("svi", 3e5, 8e4), ("map", 300, 200)])
def test_a_fit_that_misses_targets_in_raw_units_says_so(method, shift, scale):
    with pytest.warns(ConvergenceWarning, match="does not explain its own training rows"):
        bn.fit(small_bnn(), X, shift + scale * Y, method=method, seed=0)


@pytest.mark.filterwarnings("error::bayesnets.errors.ConvergenceWarning")
def test_raw_units_are_fine_under_a_model_that_expects_them():
    model = small_bnn(lambda output: torch.distributions.Normal(150 + 70 * output, 14.0))
    posterior = bn.fit(model, X, 150 + 70 * Y, method="map", seed=0)
    assert bn.analysis.rmse(posterior.predict(X), 150 + 70 * Y) < 20


def test_a_fit_that_runs_out_of_steps_says_so():
    model = bn.BNN(nn.Linear(2, 1), bn.nn.Gaussian(1.0), bn.nn.NormalPrior(1e4))
    with pytest.warns(ConvergenceWarning, match="still moving"):
        bn.fit(model, X, Y + 1000, method=bn.infer.MAP(lr=0.01), seed=0)
    whitened = bn.fit(model, X, Y + 1000, method="map", seed=0)
    assert whitened.predict(X).mean.mean() == pytest.approx(1000 + float(Y.mean()), abs=0.05)


def test_divergences_and_bad_mixing_warn():
    def funnel(x, y=None):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 4.0))
        pyro.sample("w", dist.Normal(0.0, scale).expand([9]).to_event(1))
        observe(dist.Normal(scale.log().abs() * normal("sign").sign(), 30.0), x, y)

    with pytest.warns(ConvergenceWarning) as caught:
        bn.fit(
            funnel,
            X,
            Y,
            method=NUTS(target_accept=0.5, warmup=100, draws=100),
            seed=0,
            progress=False,
        )
    assert any("divergent transition" in str(warning.message) for warning in caught)
    with pytest.warns(ConvergenceWarning, match="not mixed"):
        bn.fit(small_bnn(), X, Y, method=brief("sgld", draws=10, steps=0), seed=0)


def centred(x, y=None):
    observe(dist.Normal((x - x.mean(0)) @ normal("w", 2), 1.0), x, y)


def penalised_in_one_sum(x, y=None):
    mean = x @ normal("w", 2)
    pyro.factor("penalty", -mean.square().sum())
    observe(dist.Normal(mean, 1.0), x, y)


def test_rows_that_depend_on_each_other_are_never_split():
    x, y = wavy(300)
    with pytest.warns(UserWarning, match="depends on other rows"):
        posterior = fit(centred, x, y, method=MAP(steps=3))
    with pytest.warns(UserWarning, match="one piece"):
        mean = posterior.predict(x).mean
    np.testing.assert_allclose(mean, (x - x.mean(0)) @ posterior.draws["w"][0].numpy(), atol=1e-5)
    with pytest.raises(ValueError, match="cannot be chunked"):
        posterior.predict_chunks(x)
    with pytest.warns(UserWarning, match="cannot be minibatched"):
        fit(penalised_in_one_sum, x, y, method=MAP(batch_size=10))


def test_a_random_density_cannot_go_to_a_sampler():
    def noisy(x, y=None):
        observe(dist.Normal((x + torch.randn_like(x)) @ normal("w", 2), 1.0), x, y)

    with pytest.raises(ValueError, match="random numbers outside"):
        fit(noisy, X, Y, method="nuts")


WHOLE = np.round(4 * X)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (WHOLE.tolist(), Y.tolist()),
        (WHOLE.astype(np.int16), Y[:, None]),
        (np.asfortranarray(WHOLE).astype(">f8"), Y[::-1][::-1]),
        (torch.tensor(WHOLE, requires_grad=True), torch.tensor(Y)),
        (pd.DataFrame(WHOLE).convert_dtypes(), pd.Series(Y)),
        (pl.DataFrame(WHOLE), pl.Series(Y)),
    ],
    ids=["lists", "integers", "layout", "tensors", "pandas", "polars"],
)
def test_data_as_people_keep_it(x, y):
    expected = fit(small_bnn(), WHOLE, Y, method=brief("svi")).predict(X).mean
    np.testing.assert_array_equal(
        fit(small_bnn(), x, y, method=brief("svi")).predict(X).mean, expected
    )


def test_columns_are_realigned_or_refused():
    frame = pd.DataFrame(X, columns=["a", "b"])
    posterior = fit(small_bnn(), frame, Y, method=brief("map"))
    np.testing.assert_array_equal(
        posterior.predict(frame[["b", "a"]]).mean, posterior.predict(X).mean
    )
    with pytest.raises(ValueError, match=r"fitted on \['a', 'b'\]"):
        posterior.predict(frame.rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match=r"shape \(30, 1\)"):
        posterior.predict(X[:, :1])
    with pytest.raises(ValueError, match="NaN"):
        posterior.predict(spoiled(X, np.nan))


def test_a_method_cannot_take_a_built_in_ones_name():
    with pytest.raises(ValueError, match=r"'nuts' is that of bn.infer.NUTS"):

        class Mine(SVI):
            name = "nuts"

    assert isinstance(brief("nuts"), NUTS)


@pytest.mark.parametrize(
    ("levels", "width", "outputs", "cause"),
    [(9, 8, 1, "index out of range"), (10, 5, 1, "cannot be multiplied"), (10, 8, 3, "of outputs")],
)
def test_a_mistake_beside_an_embedding_is_not_put_down_to_the_dtype(levels, width, outputs, cause):
    net = nn.Sequential(nn.Embedding(levels, 4), nn.Flatten(), nn.Linear(width, outputs))
    with pytest.raises(ValueError, match=cause):
        fit(bn.BNN(net, bn.nn.Gaussian()), np.arange(60).reshape(30, 2) % 10, np.arange(30.0))
