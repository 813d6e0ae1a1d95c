"""`lightning setup`: install what pip cannot."""

import argparse

from ..meltingpot_setup import install_meltingpot


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("setup", help="install Melting Pot's substrates")
    parser.add_argument("package", choices=["meltingpot"])
    parser.set_defaults(execute=lambda _: install_meltingpot())
