"""`lightning run`: train and test a recipe."""

import argparse

from ..config import files
from ..config.overrides import read_config

EXAMPLES = """\
Any key of the recipe can be overridden with --key value:

  lightning run agl_low
  lightning run agl_low --seeds 50 --seed 1000 --cohort 25 --model.setting 3
  lightning run blindsight --model.wager my_lab.MyWager --model.wager.dropout 0.2
  lightning run agl_high --sweep '{model.setting: [1, 6]}' --trainer.precision bf16-mixed
  lightning run agl_low --print_config > mine.yaml
"""


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run",
        help="train and test a recipe, and write its run directory",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("recipe", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument(
        "--output", metavar="DIR", help="the run directory, new or to be resumed (default: under runs/)"
    )
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: as cores and memory allow)")
    parser.add_argument(
        "--slurm", metavar="PARTITION", help="run as a SLURM array; or sbatch's options, as '{mem: 4G}'"
    )
    parser.add_argument("--print_config", action="store_true", help="print the resolved recipe and stop")
    parser.add_argument("--quiet", action="store_true", help="print no progress and no tables")
    parser.set_defaults(execute=run_recipe, overrides={})


def run_recipe(arguments: argparse.Namespace) -> None:
    config = read_config(arguments.recipe, arguments.overrides)  # finds most errors before the slow imports
    if arguments.print_config:
        from ..config.resolved import Recipe

        recipe = Recipe(config)
        for cell in recipe.cells:
            cell.build_for_validation()
        print(files.dump_yaml(recipe.to_tree()), end="")
    else:
        from ..runner.run import run

        slurm = arguments.slurm
        slurm = files.parse_yaml(slurm, "--slurm") if slurm and slurm.lstrip().startswith("{") else slurm
        run(arguments.recipe, arguments.overrides, arguments.output, arguments.workers, arguments.quiet, slurm)
