"""`lightning import`: make a run directory from people's trials."""

import argparse

from ..errors import RecipeError

EXAMPLES = """\
Columns with the names of the Confidence Database, metadpy or statConfR need no option, and `none` means no column:

  lightning import data.csv --output runs/people
  lightning import data.csv --where Task=A --conditions Session
  lightning import data.csv --subject id --response key --responses f=left j=right --scale low,medium,high
  lightning report runs/people runs/model
"""
COLUMN_OPTIONS = {
    "subject": "subjects' names",
    "stimulus": "the two stimulus classes",
    "response": "responses",
    "correct": "1 for a correct response and 0 for an error",
    "confidence": "confidence in the response given",
    "reaction_time": "decision times",
    "strength": "stimulus strength: higher is easier",
    "difficulty": "instead of --strength: higher is harder",
    "emphasis": "a manipulation of speed against accuracy",
    "positive_evidence": "a manipulation of the evidence for both choices",
}
LIST_OPTIONS = {
    "conditions": ("COLUMN", "score each combination of these columns' values separately"),
    "where": ("COLUMN=VALUE", "read only these rows; separate several values by commas"),
    "responses": ("RESPONSE=STIMULUS", "the stimulus code for which each response code is correct"),
    "missing": ("[COLUMN=]VALUE", "further codes of a missed trial"),
}


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "import",
        help="make a run directory from people's trials",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("file", metavar="FILE", help="a CSV file with a row for each trial")
    parser.add_argument("--output", metavar="DIR", help="a new directory (default: under runs/)")
    parser.add_argument("--quiet", action="store_true", help="print no tables and no notes")
    for name, (metavar, description) in LIST_OPTIONS.items():
        parser.add_argument(f"--{name}", nargs="+", action="extend", metavar=metavar, help=description)
    parser.add_argument("--scale", help="confidence is ascending, descending or signed; or its labels, as low,high")
    parser.add_argument("--levels", type=int, metavar="N", help="ratings for meta-d′ (default: the scale's, or 4)")
    parser.add_argument("--population", metavar="NAME", help="imports with equal names are paired by subject")
    columns = parser.add_argument_group("columns")
    for name, description in COLUMN_OPTIONS.items():
        columns.add_argument(f"--{name}", metavar="COLUMN", help=description)
    parser.set_defaults(execute=import_file)


def parse_pairs(option: str, items: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not equals or key in pairs:
            raise RecipeError(f"--{option}: {item!r} must have the form {LIST_OPTIONS[option][0]}, once for each key.")
        pairs[key] = value
    return pairs


def import_file(arguments: argparse.Namespace) -> None:
    names = (*COLUMN_OPTIONS, *LIST_OPTIONS, "scale", "levels")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.where:
        options["where"] = {key: value.split(",") for key, value in parse_pairs("where", arguments.where).items()}
    if arguments.responses:
        options["responses"] = parse_pairs("responses", arguments.responses)
    from ..people import import_trials

    import_trials(arguments.file, arguments.output, arguments.quiet, arguments.population, **options)
