import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from bayesnets.predictive.families.student_cdf import student_cdf

SIZES = np.r_[0, np.geomspace(1e-6, 1e9, 150), np.inf]
T = np.r_[-SIZES, SIZES]


@given(st.lists(st.floats(-0.5, 3.2), min_size=1, max_size=4))
def test_it_matches_scipy_to_relative_precision_far_into_the_tail(exponents):
    df, t = np.broadcast_arrays(10 ** np.array(exponents)[:, None], T)
    found = student_cdf(df.copy(), t.copy())
    np.testing.assert_allclose(found, special.stdtr(df, t), rtol=1e-10, atol=1e-140)


@pytest.mark.parametrize("df_shape", [(3, 1, 2), (3, 50, 2)])
def test_degrees_of_freedom_may_differ_by_output_or_by_row(df_shape):
    rng = np.random.default_rng(0)
    t = 5 * rng.normal(size=(3, 50, 2))
    df = np.broadcast_to(rng.uniform(2, 30, df_shape), t.shape)
    np.testing.assert_allclose(student_cdf(df, t), special.stdtr(df, t), rtol=1e-10)
