"""`lightning play`: write a GIF of a trained agent."""

import argparse
import io
from pathlib import Path

from ..config.network_options import add_network_options, parse_cell
from ..errors import RecipeError

MAX_FRAME_COUNT = 5000


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("play", help="write a GIF of a trained agent")
    parser.add_argument("run", metavar="RUN", help="a run directory")
    add_network_options(parser)
    parser.add_argument(
        "--frames", type=int, default=500, metavar="N", help="the maximum episode length (default: 500)"
    )
    parser.add_argument("--output", metavar="FILE", help="where to write (default: play.gif in the run directory)")
    parser.set_defaults(execute=play_episode)


def play_episode(arguments: argparse.Namespace) -> None:
    cell = parse_cell(arguments.cell)
    output = Path(arguments.output or Path(arguments.run, "play.gif"))
    if not 1 <= arguments.frames <= MAX_FRAME_COUNT:
        raise RecipeError(f"--frames: {arguments.frames} is not from 1 to {MAX_FRAME_COUNT:,}.")
    if output.suffix.lower() != ".gif":
        raise RecipeError(f"--output: {output} should end in .gif.")
    from ..runner.loading import load
    from ..storage.files import write_file

    first, *rest = load(arguments.run, arguments.seed, cell).render_episode(arguments.frames)
    first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=80, loop=0)
    write_file(output, gif.getvalue())
    print(f"Wrote {len(rest) + 1} frames to {output}")
