import matplotlib.style
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from report_helpers import make_cell

from metacog.metrics import score_trials
from metacog.report.plots import plot_distributions, plot_wagers
from metacog.report.plotting import STYLE
from metacog.tasks.classifier import plots as classifier_plots
from metacog.tasks.continual import plots as continual_plots
from metacog.tasks.perception import plots as perception_plots


def test_panels_of_one_metric_share_an_axis_that_covers_both():
    cells = [make_cell({"a": a, "b": b}, score=np.add([0, 1, 2], 100 * a)) for a in (0, 1) for b in (0, 1)]
    (plot,) = plot_distributions(cells)
    upper, lower = plot.figure.axes
    assert upper.get_shared_y_axes().joined(upper, lower)
    assert upper.get_ylim() == lower.get_ylim()
    assert upper.get_ylim()[0] < 0 < 102 < upper.get_ylim()[1]


def test_environments_do_not_share_an_axis():
    cells = []
    for env, scale in {"small": 1, "large": 100}.items():
        for setting in (1, 2):
            cells.append(make_cell({"model.env": env, "model.setting": setting}, score=[scale, 2 * scale]))
            cells[-1].settings["model"]["env"] = env
    (plot,) = plot_distributions(cells)
    small, large = (axes.get_ylim()[1] for axes in plot.figure.axes)
    assert small < 10 < large


def test_distributions_have_a_legend_and_labels_that_fit():
    metrics = dict.fromkeys(["grammaticality_accuracy", "subthreshold/softmax_calibration_error"], (0.1, 0.2))
    cells = [make_cell({"model.wager": name}, **metrics) for name in ("SecondOrderWager", "my_lab.SquaredError")]
    with matplotlib.style.context(STYLE):
        (plot,) = plot_distributions(cells)
        FigureCanvasAgg(plot.figure).draw()
    assert [text.get_text() for text in plot.figure.legends[0].get_texts()] == ["one seed", "mean, 95% interval"]
    for axes in plot.figure.axes:
        assert axes.yaxis.label.get_window_extent().height <= axes.bbox.height
        assert all(label.get_window_extent().x0 >= 0 for label in axes.get_xticklabels())


@pytest.mark.parametrize(
    ("columns", "metric"),
    [(["correct"], "type2_auroc"), (["correct", "certainty"], "type2_auroc"), (["small_error"], "error_auroc")],
)
def test_the_roc_has_the_area_that_is_reported(columns, metric):
    rng = np.random.default_rng(0)
    outcome = rng.random(2000) < 0.6
    values = {"correct": outcome, "small_error": outcome, "certainty": rng.normal(size=2000) - outcome}
    trials = {name: values[name] for name in columns} | {
        "log_odds": rng.normal(size=2000) + outcome,
        "deserved": outcome,
    }
    (plot,) = plot_wagers([make_cell({}, trials={name: column[None] for name, column in trials.items()}, score=[0])])
    x, y = plot.figure.axes[0].lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(score_trials(trials)[metric], abs=0.01)


@pytest.mark.parametrize("censored_value", [True, np.nan], ids=["current", "migrated from format 1"])
def test_censored_reaction_times_are_marked_and_not_averaged(censored_value):
    strength = np.linspace(0.005, 1, 200)[None]
    censored = (strength < 0.49) | (np.arange(200) % 10 == 0)
    trials = {"strength": strength, "reaction_time": np.where(censored, 50, 20)}
    trials["censored"] = np.where(censored, censored_value, False)
    (plot,) = perception_plots.plot_stimulus_strength([make_cell({}, trials=trials, score=[0])])
    means, markers = plot.figure.axes[0].lines
    np.testing.assert_array_equal(means.get_ydata(), [np.nan] * 5 + [20] * 5)
    assert markers.get_xdata() == pytest.approx(means.get_xdata()[:5])


def test_temperature_scaling_is_drawn_in_the_calibration_panel():
    correct = np.arange(100)[None] < 65
    trials = {"softmax": np.full((1, 100), 0.95), "temperature": np.full((1, 100), 0.65), "softmax_correct": correct}
    (plot,) = classifier_plots.plot_confidence_baselines([make_cell({}, trials=trials, score=[0])])
    (line,) = (line for line in plot.figure.axes[1].lines if line.get_linestyle() == "-.")
    assert line.get_xydata()[6] == pytest.approx([0.65, 0.65])


def test_a_subclass_metric_is_not_taken_for_a_game():
    names = [f"{game}/{name}" for game in ("pong", "golf") for name in ("learned_return", "return", "random_return")]
    metrics = {name: [1] for name in ("mean/learned_return", *names, "best/learned_return")}
    (plot,) = continual_plots.plot_return_matrices(
        [
            make_cell(
                {},
                trials={"evaluations/return": np.ones((1, 8)), "evaluations/game": np.arange(8) % 2},
                retention=[1],
                **metrics,
            )
        ]
    )
    assert [label.get_text() for label in plot.figure.axes[0].get_xticklabels()] == ["pong", "golf"]
