"""Lesions of the 2-back network that separate d′ from meta-d′. The layers and doses were chosen on seeds 1000 and 1001.

python benchmarks/lesion.py  # writes runs/lesion/, and the figure in docs/figures/lesion.svg
"""

from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

import metacog
from metacog.metrics import compute_paired_contrast, interval
from metacog.report.plotting import STYLE, Plot, draw_band

OUTPUT_DIRECTORY, FIGURE_PATH = Path("runs/lesion"), Path(__file__).parents[1] / "docs/figures/lesion.svg"
METRICS = ("accuracy", "d_prime", "meta_d", "type2_auroc")
LESIONS = (
    ("wager.comparator", "silence", [0, 0.25, 0.5, 0.8]),
    ("wager.comparator", "noise", [0, 0.5, 1, 2]),
    ("reader.decision", "noise", [0, 0.5, 1, 2]),
    ("reader.lstm", "noise", [0, 0.1, 0.2, 0.3]),
)


def format_change(values: np.ndarray, intact: np.ndarray) -> str:
    difference, low, high, *_ = compute_paired_contrast(values, intact)
    return f"{difference:+.3f} ± {(high - low) / 2:.3f}" if difference else "0"


def main() -> None:
    trained = metacog.run("nback", {"model.n": 2, "seeds": 10}, OUTPUT_DIRECTORY / "trained", quiet=True)
    intact = trained.cells[0].metrics
    print("intact", *(f"{name} {(i := interval(intact[name])).mean:.3f} ± {i.high - i.mean:.3f}" for name in METRICS))
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, (layer, kind, doses) in zip(figure.subplots(1, len(LESIONS), sharey=True), LESIONS, strict=True):
        overrides = {"lesion": layer, "sweep": {f"lesion.{kind}": doses}}
        cells = metacog.evaluate_run(trained.path, overrides, OUTPUT_DIRECTORY / f"{layer}-{kind}", quiet=True).cells
        for dose, cell in zip(doses, cells, strict=True):
            print(layer, kind, dose, *(format_change(cell.metrics[name], intact[name]) for name in METRICS), sep=" | ")
        for series, name in enumerate(("d_prime", "meta_d")):
            draw_band(axes, np.array(doses), np.stack([cell.metrics[name] for cell in cells], 1), series, "o-")
        axes.set(title=layer, xlabel=f"lesion.{kind}", xticks=doses)
    figure.axes[0].set(ylabel="sensitivity", ylim=(0, None))
    figure.legend(figure.axes[0].lines, ["d′", "meta-d′"], loc="outside right center")
    FIGURE_PATH.write_bytes(Plot("lesion", "", figure).render_svg())


if __name__ == "__main__":
    with matplotlib.style.context(["default", STYLE]):
        main()
