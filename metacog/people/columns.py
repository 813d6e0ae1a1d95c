"""Finding the column of each role in a file's header. A column is identified by its position."""

from metacog.errors import RecipeError, suggest_choice

from .options import KNOWN_NAMES, NO_COLUMN, ImportOptions
from .parsing import normalize_name

METADPY_COLUMNS = {"", "Stimuli", "Responses", "Accuracy", "Confidence", "nTrial"}


def match_columns(header: list[str], name: str) -> list[int]:
    """The columns called `name`, ignoring case and punctuation."""
    return [index for index, column in enumerate(header) if normalize_name(column) == normalize_name(name)]


def find_column(header: list[str], name: str, option: str) -> int:
    """The one column called `name`, which `option` gave. An exact spelling takes precedence."""
    matches = [index for index, column in enumerate(header) if column == name] or match_columns(header, name)
    if not matches:
        raise RecipeError(f"--{option}: there is no column {name!r}. {suggest_choice(name, header)}")
    if len(matches) > 1:
        raise RecipeError(f"--{option}: columns {matches[0] + 1} and {matches[1] + 1} are both {name!r}. Rename one.")
    return matches[0]


def assign_roles(header: list[str], options: ImportOptions) -> dict[str, int]:
    """The column of each role that `options` name, and of each other role that has one of its `KNOWN_NAMES`."""
    named = {role: name for role in KNOWN_NAMES if (name := getattr(options, role)) is not None}
    roles = {role: find_column(header, name, role) for role, name in named.items() if name != NO_COLUMN}
    if {"strength", "difficulty"} <= roles.keys():
        raise RecipeError("--strength and --difficulty exclude each other.")
    if not named.keys().isdisjoint(("strength", "difficulty")):
        named |= {"strength": NO_COLUMN, "difficulty": NO_COLUMN}
    for role in (role for role in KNOWN_NAMES if role not in named):
        for name in KNOWN_NAMES[role]:
            if (matches := match_columns(header, name)) and set(roles.values()).isdisjoint(matches):
                roles[role] = find_column(header, name, role)
                break
    required = ["stimulus", "correct" if "correct" in roles else "response", "confidence"]
    if "subject" not in named and not ("Stimuli" in header and set(header) <= METADPY_COLUMNS):
        required.append("subject")
    for role in (role for role in required if role not in roles):
        if role in named:
            raise RecipeError(f"--{role} {NO_COLUMN}: the analysis needs this column.")
        name, advice = KNOWN_NAMES[role][0], " (none, if the file is one subject)" * (role == "subject")
        if matches := match_columns(header, name):
            other_role = next(key for key, index in roles.items() if index in matches)
            raise RecipeError(f"--{other_role} takes the column {name!r}. Name another with --{role}{advice}.")
        choices = suggest_choice(name, [column[:40] for column in header], cutoff=0.7)
        raise RecipeError(f"There is no column {name!r}. Name it with --{role}{advice}. {choices}")
    return roles
