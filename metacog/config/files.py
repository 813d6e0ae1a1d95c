"""Finding, reading and writing YAML files."""

import io
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from metacog import recipes
from metacog.errors import RecipeError, suggest_choice

from .trees import MAX_VALUE_COUNT

MAX_FILE_BYTES = 256 * 1024
MAX_CHARACTER_COUNT = 4_000_000


def list_shipped_recipes() -> dict[str, Path]:
    """The path of each shipped recipe, by name."""
    return {path.stem: path for path in sorted(Path(recipes.__file__).parent.glob("*.yaml"))}


def find_recipe(recipe: str | Path, directory: Path = Path()) -> Path:
    """The file `recipe`, relative to `directory`; or else the shipped recipe NAME or recipes/NAME.yaml."""
    path = Path(recipe).expanduser()
    if (directory / path).is_file():
        return directory / path
    name, shipped = path.name.removesuffix(".yaml"), list_shipped_recipes()
    if name in shipped and path.parent in (Path(), Path("recipes")):
        return shipped[name]
    if (directory / path / "recipe.yaml").is_file():
        raise RecipeError(f"{recipe} is a run directory. Its recipe is {path / 'recipe.yaml'}.")
    hint = "" if name in shipped else suggest_choice(name, shipped)
    raise RecipeError(f"There is no file or shipped recipe called {recipe}. {hint}".strip())


def check_nodes(root: Node) -> None:
    """Refuse a document whose aliases and merge keys exceed the size limits once expanded, before they are expanded.

    Duplicate keys are refused here too, since ruamel.yaml accepts them in a mapping that has a merge key.
    """
    pending, value_count, character_count = [root], 0, 0
    while pending:
        node = pending.pop()
        if isinstance(node, ScalarNode):
            character_count += len(node.value)
        else:
            children = list(chain(*node.value)) if isinstance(node, MappingNode) else node.value
            pending += children
            value_count += len(children)
        if value_count > MAX_VALUE_COUNT or character_count > MAX_CHARACTER_COUNT:
            limits = f"{MAX_VALUE_COUNT:,} values and {MAX_CHARACTER_COUNT:,} characters, with aliases expanded"
            raise MarkedYAMLError(problem=f"a recipe may hold {limits}", problem_mark=node.start_mark)
        if isinstance(node, MappingNode):
            names = set()
            for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
                if key.value in names:
                    raise MarkedYAMLError(problem=f'found duplicate key "{key.value}"', problem_mark=key.start_mark)
                names.add(key.value)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML 1.2, in which `7e-5` is a number and a duplicate key is an error. Errors start with `source`."""
    yaml = YAML(typ="safe", pure=True)
    try:
        if (root := yaml.compose(text)) is None:
            return None
        check_nodes(root)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        cause = str(error.problem).split(" with value")[0] if isinstance(error, DuplicateKeyError) else error.problem
        has_nbsp = "\xa0" in (text if isinstance(text, str) else text.decode(errors="replace"))
        hint = " It has a no-break space (U+00A0), which YAML does not treat as a space." * has_nbsp
        raise RecipeError(f"{source}, line {error.problem_mark.line + 1}: {cause}.{hint}") from None
    except Exception as error:  # a malformed tagged value raises KeyError, TypeError and others
        raise RecipeError(f"{source} is not YAML in UTF-8: {str(error).partition('\n')[0]:.200}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in the YAML file at `path`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RecipeError(f"{path} is larger than a recipe may be, {MAX_FILE_BYTES // 1024} KiB.")
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise RecipeError(f"{path} must be a mapping, such as `extends: agl_low`.")
    return content


def dump_yaml(content: dict[str, Any]) -> str:
    """`content` as block-style YAML, in insertion order and without aliases."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.default_flow_style, yaml.width = False, 200
    yaml.dump(content, text)
    return text.getvalue()
