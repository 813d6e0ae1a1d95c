"""`lightning test`: test a run's stored weights under other conditions."""

import argparse

from ..config.network_options import parse_cell
from ..evaluation import evaluate_run

EXAMPLES = """\
Test conditions are overridden with --key value, and may be swept. `--lesion LAYER` damages a layer, with
`--lesion.silence SHARE` of its units or `--lesion.noise SD`:

  lightning test runs/blindsight --model.noise 0.1 --output runs/noisy
  lightning test runs/nback --sweep '{model.test_length: [10, 20, 40]}' --cell '{model.n: 2}'
  lightning test runs/blindsight --lesion wager.comparator --sweep '{lesion.silence: [0, 0.5, 0.9]}'
"""


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "test",
        help="test a run's networks under other conditions or with a lesion, without training",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("run", metavar="RUN", help="a run directory, which is only read; or a test's recipe.yaml")
    parser.add_argument("--output", metavar="DIR", help="a run directory, new or to be resumed (default: under runs/)")
    parser.add_argument("--cell", help="in a sweep, which cells, as in '{model.setting: 6}' (default: all)")
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: one per core or GPU)")
    parser.add_argument("--quiet", action="store_true", help="print no progress and no tables")
    parser.set_defaults(execute=evaluate_weights, overrides={})


def evaluate_weights(arguments: argparse.Namespace) -> None:
    cell = parse_cell(arguments.cell)
    evaluate_run(arguments.run, arguments.overrides, arguments.output, arguments.workers, arguments.quiet, cell)
