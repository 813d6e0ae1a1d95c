"""`lightning fit`: fit a trained network's readout to each subject of an import."""

import argparse

from ..config.network_options import add_network_options, parse_cell


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("fit", help="fit a trained network to people's choices and ratings")
    parser.add_argument("run", metavar="RUN", help="a run directory of the recipe `discrimination`")
    parser.add_argument("--to", metavar="PEOPLE", required=True, help="a directory that `lightning import` wrote")
    add_network_options(parser)
    parser.add_argument("--output", metavar="DIR", help="a new directory (default: under runs/)")
    parser.add_argument("--quiet", action="store_true", help="print no tables and no notes")
    parser.set_defaults(execute=fit_network)


def fit_network(arguments: argparse.Namespace) -> None:
    cell = parse_cell(arguments.cell)
    from ..fitting import fit_run

    fit_run(arguments.run, arguments.to, arguments.output, arguments.seed, cell, arguments.quiet)
