"""The command line. Each module of `metacog.commands` adds one command."""

import argparse
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from . import commands
from .config import files
from .config.overrides import KEYS
from .errors import RecipeError, RunError, suggest_choice


class Parser(argparse.ArgumentParser):
    """Raises `RecipeError` for a usage error, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise RecipeError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="lightning", description="Run metacog's experiments. `metacog` is the same command.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        import_module(module.name).add_parser(subparsers)
    subparser = subparsers.choices.get(argv[0])
    if subparser is None or subparser.get_default("overrides") is None:
        return parser.parse_args(argv)
    known_tokens, overrides = split_overrides(argv, list(subparser._option_string_actions))
    subparser.set_defaults(overrides=overrides)
    return parser.parse_args(known_tokens)


def split_overrides(argv: Sequence[str], options: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Split the command line into the command's own `options` and arguments, and the recipe's overrides."""
    known_tokens: list[str] = []
    overrides: dict[str, Any] = {}
    remaining = iter(argv)
    for token in remaining:
        option, equals, text = token.partition("=")
        key = option.removeprefix("--")
        if not token.startswith("--") or option in options:
            known_tokens.append(token)
            continue
        if key.split(".")[0] not in KEYS and (hint := suggest_choice(option, options, cutoff=0.8)).endswith("?"):
            raise RecipeError(f"{option}: unknown option. {hint}")
        text = text if equals else next(remaining, "--")
        if text.startswith("--"):
            raise RecipeError(f"{option}: needs a value.")
        if key in overrides:
            raise RecipeError(f"{option}: is given twice.")
        overrides[key] = text if key in ("description", "cost") else files.parse_yaml(text, option)
    return known_tokens, overrides


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default that of this process, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        arguments = parse_arguments(argv or ["--help"])
        arguments.execute(arguments)
    except (RecipeError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, RecipeError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
