"""`lightning list`: show the shipped recipes."""

import argparse

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..config import files
from ..config.overrides import read_config


def add_parser(commands: argparse._SubParsersAction) -> None:
    commands.add_parser("list", help="show the shipped recipes").set_defaults(execute=list_recipes)


def list_recipes(_: argparse.Namespace) -> None:
    table = Table("recipe", "what it runs", "rough cost", box=None)
    for name, path in files.list_shipped_recipes().items():
        settings = read_config(path, {}).settings
        table.add_row(*map(Text, (name, settings["description"], settings["cost"])))
    Console().print(table)
