"""Every style of model has the density that Pyro's own NUTS sees, on both engines."""

import numpy as np
import pyro
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model

import bayesnets as bn
from bayesnets.compiler.derivatives import value_and_grad
from bayesnets.model.density import Density
from bayesnets.model.general.arguments import Call
from bayesnets.model.general.bound import GeneralModel
from tests.model.general.styles import STYLES, noise
from tests.problems import brief, fit

each_style = pytest.mark.parametrize("style", STYLES, ids=lambda style: style.__name__)


@each_style
def test_the_density_and_its_gradient_are_pyros(style):
    function, args, kwargs = style()
    model = GeneralModel(function, Call(args=args, kwargs=kwargs))
    density = Density(model)
    with pyro.get_param_store().scope():
        _, potential, _, _ = initialize_model(*style())
        for seed in range(2):
            theta = 0.7 * noise(density.size, seed=seed)
            value, gradient = value_and_grad(lambda t: density.log_joint(t, model.batch()), theta)
            expected = -potential(density.split(theta.requires_grad_()))
            torch.testing.assert_close(value, expected.detach(), rtol=1e-4, atol=1e-4)
            (slope,) = torch.autograd.grad(expected, theta)
            torch.testing.assert_close(gradient, slope, rtol=1e-3, atol=1e-3)


@each_style
def test_both_engines_take_the_same_steps_and_end_in_arviz_and_a_file(style, tmp_path):
    model, args, kwargs = style()
    data = {"args": args, "kwargs": kwargs}
    eager, compiled = (
        fit(model, **data, method=brief("map"), engine=engine) for engine in ("eager", "compiled")
    )
    np.testing.assert_allclose(eager.history["loss"], compiled.history["loss"], 1e-3, 1e-4)
    compiled.save(tmp_path / "fit.nc")
    ours = compiled.to_arviz(**data, prior=True)
    loaded = bn.Posterior.load(tmp_path / "fit.nc", style()[0]).to_arviz(**data)
    if style.__name__ != "only_factors":
        for group in ("log_likelihood", "posterior_predictive", "observed_data"):
            assert set(ours[group].data_vars) == set(ours["prior_predictive"].data_vars)
            assert ours[group].equals(loaded[group])
    assert not pyro.get_param_store().keys()
