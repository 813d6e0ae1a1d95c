"""The figure of docs/discrimination.md: the people's signatures above those of the fitted network.

python benchmarks/fitted_signatures.py FIT docs/figures/discrimination.svg
"""

import sys

import matplotlib.style
from matplotlib.figure import Figure

import metacog
from metacog.report.plotting import STYLE
from metacog.report.signatures import FIGURE_TEXTS, draw_signature, tabulate_signatures

SIGNATURES = (
    "psychometric",
    "confidence_by_strength",
    "accuracy_by_confidence",
    "chronometric",
    "reaction_time_quantiles",
)

if __name__ == "__main__":
    tables = tabulate_signatures(metacog.Results(sys.argv[1]).cells)
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(11.5, 4.6), layout="constrained")
        grid = figure.subplots(len(tables), len(SIGNATURES), sharex="col", sharey="col")
        for row, (name, table) in zip(grid, tables.items(), strict=True):
            for axes, signature in zip(row, SIGNATURES, strict=True):
                text = FIGURE_TEXTS[signature]
                draw_signature(axes, table[table["signature"] == signature], text.is_proportion)
                axes.set(title=name.removeprefix("observer "), xlabel=text.xlabel, ylabel=text.ylabel)
        figure.savefig(sys.argv[2], metadata={"Date": None})
