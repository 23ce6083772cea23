import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import bayesnets as bn
from tests.problems import fit, seeded

BRIEF = bn.infer.MAP(steps=20)


def heard_from(predict, x):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        predict(x)
    return [str(each.message) for each in heard]


def patients(rows=80):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"age": rng.uniform(20, 80, rows), "smokes": rng.integers(2, size=rows) * 1.0})
    return x.assign(pressure=rng.normal(120, 10, rows)), rng.integers(2, size=rows)


def classifier(columns):
    return bn.BNN(seeded(bn.nn.MLP, columns, (4,), 2), bn.nn.Categorical())


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("code", [9999, -9999])
def test_a_code_for_a_missing_value_is_named_even_after_loading(code, rescale, tmp_path):
    (x, y), model = patients(), classifier(3)
    fit(model, x, y, method=BRIEF, rescale=rescale).save(tmp_path / "fit.nc")
    posterior, new = bn.Posterior.load(tmp_path / "fit.nc", model), x.copy()
    new.loc[[7, 9], "smokes"] = code
    (said,) = heard_from(posterior.predict, new[["smokes", "pressure", "age"]])
    assert f"Row 7, column 'smokes', of x holds {code}," in said
    assert "between about 0 and 1. On such rows (2 of 80)" in said
    assert heard_from(lambda x: list(posterior.predict_chunks(x)), new) == [said]
    assert not heard_from(posterior.predict, 5 * x)


def test_images_in_other_units_warn_but_a_pixel_that_was_dark_does_not():
    images = np.random.default_rng(1).random((40, 4, 4))
    images[:, 0, 0] /= 255
    net = seeded(lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2)))
    for x in images, images.reshape(40, 16):
        posterior = fit(bn.BNN(net, bn.nn.Categorical()), x, np.arange(40) % 2, method=BRIEF)
        assert not heard_from(posterior.predict, np.ones_like(x))
        (said,) = heard_from(posterior.predict, 255 * x)
        assert "(40 of 40)" in said


def test_an_update_on_one_row_does_not_make_ordinary_rows_wild():
    x, model = np.linspace(-3, 3, 40)[:, None], classifier(1)
    first = fit(model, x, np.arange(40) % 2, method=BRIEF)
    later = fit(model, np.array([[0.01]]), np.array([1]), method=BRIEF, init=first)
    assert not heard_from(later.predict, x)


def test_a_regression_may_extrapolate():
    x, y = patients()
    model = bn.BNN(seeded(bn.nn.MLP, 3, (4,), 1), bn.nn.Gaussian())
    assert not heard_from(fit(model, x, 1.0 * y, method=BRIEF).predict, 1000 * x)


def test_an_estimator_warns_once_in_its_own_columns():
    x, y = patients()
    estimator = bn.BayesianClassifier(BRIEF, random_state=0).fit(x, y)
    (said,) = heard_from(estimator.predict_proba, x.assign(age=1e9))
    assert said.startswith("Column 'age'")
