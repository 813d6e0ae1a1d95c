"""`lightning report`: rebuild a run's report, or compare several runs."""

import argparse
from pathlib import Path


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("report", help="rebuild a run's report, or compare several runs")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory; the first is the reference")
    parser.add_argument("--output", metavar="DIR", help="where to write (default: the run, or under runs/)")
    parser.add_argument("--trials", action="store_true", help="also write trials.csv, in metadpy's columns")
    parser.set_defaults(execute=report_runs)


def report_runs(arguments: argparse.Namespace) -> None:
    from ..report.publish import rebuild_report

    rebuild_report([Path(run) for run in arguments.runs], arguments.output, arguments.trials)
