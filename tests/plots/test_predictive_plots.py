import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from bayesnets import Predictive, analysis, plots
from tests.predictive.simulated import classified, normal

AWKWARD = r"_$\cost$"  # as mathtext this cannot be drawn, and legends skip a leading underscore


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("binning", ["width", "mass"])
def test_the_reliability_diagram_adds_up_to_the_ece(ax, binning):
    logits, y = classified(300, 3)
    pred = Predictive.from_logits(2 * logits)
    assert plots.reliability_diagram(pred, y, 8, binning=binning, ax=ax) is ax
    confidence, frequency = ax.lines[-1].get_data()
    drawn = np.average(np.abs(frequency - confidence), weights=ax.containers[0].datavalues)
    assert drawn == pytest.approx(analysis.ece(pred, y, 8, binning=binning))


def test_class_names_stay_text(ax):
    pred = Predictive.from_probs([0.2, 0.9], labels=[AWKWARD, "b"])
    plots.reliability_diagram(pred, ["b", AWKWARD], kind="classwise", ax=ax)
    assert legend_of(ax) == ["calibrated", AWKWARD, "b"]


def test_the_calibration_curve_shows_the_share_below_each_quantile(ax):
    pred, y = Predictive.from_gaussian(normal(3, 200), 0.5), normal(200, seed=1)
    levels, shares = plots.calibration_curve({AWKWARD: pred}, y, ax=ax).lines[-1].get_data()
    np.testing.assert_allclose(shares, (y <= pred.quantile(levels)).mean(1))
    assert AWKWARD in legend_of(ax)


def test_overconfidence_makes_a_u_shaped_histogram(ax):
    plots.pit_histogram(Predictive.from_gaussian(np.zeros(4000), 0.5), normal(4000), 10, ax=ax)
    np.testing.assert_allclose(ax.containers[0].datavalues[[0, 5, 9]], [2.6, 0.5, 2.6], atol=0.2)


def test_rows_of_no_class_count_as_wrong(ax):
    known, unknown = Predictive.from_probs([0.6, 0.9]), Predictive.from_probs([0.7, 0.2])
    thresholds, accuracy = (
        plots.accuracy_vs_confidence(known, [1, 1], unknown=unknown, ax=ax).lines[0].get_data()
    )
    np.testing.assert_allclose(
        np.interp([0.5, 0.65, 0.75, 0.85], thresholds, accuracy), [0.5, 1 / 3, 0.5, 1]
    )


def test_bands_are_the_two_intervals(ax):
    pred, x = Predictive.from_gaussian(normal(9, 4, 2), 1.0), pd.Series([3, 1, 2, 0], name=AWKWARD)
    plots.predictive_bands(pred, x, level=0.8, output=1, data=(x, normal(4, 2)), ax=ax)
    for band, bounds in zip(
        ax.collections, [pred.interval(0.8), pred.mean_interval(0.8)], strict=False
    ):
        corners = {(at, bound[row, 1]) for bound in bounds for row, at in enumerate(x)}
        assert set(map(tuple, band.get_paths()[0].vertices)) == corners
    with pytest.raises(ValueError, match="output="):
        plots.predictive_bands(pred, x, ax=ax)


def test_one_draw_gets_no_epistemic_band(ax):
    plots.predictive_bands(
        Predictive.from_gaussian([0.0, 1.0], 1.0), pd.date_range("2020", periods=2), ax=ax
    )
    assert legend_of(ax) == ["mean", "90% for a new observation"]


def test_the_map_shows_the_chosen_part(ax):
    pred, x = (
        Predictive.from_logits(normal(5, 30, 2)),
        pd.DataFrame(normal(30, 2), columns=[AWKWARD, "b"]),
    )
    plots.uncertainty_map(pred, x, part="aleatoric", data=(x[:2], [AWKWARD, "c"]), ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_array(), analysis.decompose(pred).aleatoric)
    with pytest.raises(ValueError, match=r"shape \(30, 2\)"):
        plots.uncertainty_map(pred, normal(30, 3), ax=ax)
    with pytest.raises(ValueError, match="one line"):
        plots.uncertainty_map(pred, normal(30, 1) * [1, 2], ax=ax)
