"""Stage 1: reading and merging a recipe's layers, which are the recipes that it extends, itself, and the overrides."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from metacog.errors import RecipeError, suggest_choice

from .files import find_recipe, read_yaml
from .published import Publication, parse_published
from .sweep import Axis, Sweep, check_axis, get_label, label_values
from .trees import (
    MISSING,
    Tree,
    flatten_tree,
    get_value,
    is_null,
    merge_disjoint,
    merge_trees,
    nest_value,
    normalize_tree,
    replace_value,
    split_key,
)

KEYS = ("description", "cost", "extends", "seed", "seeds", "cohort", "model", "trainer", "sweep", "published")


@dataclass(frozen=True)
class UnresolvedConfig:
    """A recipe that is merged, but not yet checked against any class."""

    settings: Tree = field(default_factory=dict)
    sweep: Sweep = field(default_factory=dict)
    publications: tuple[Publication, ...] = ()


@dataclass
class Layer:
    """One file, or the overrides, with its dotted keys nested. An axis that is None removes that key from the sweep."""

    settings: Tree = field(default_factory=dict)
    axes: dict[str, Any] = field(default_factory=dict)
    clears_sweep: bool = False


def read_config(recipe: str | Path, overrides: Mapping[str, Any]) -> UnresolvedConfig:
    """Merge `overrides`, whose keys may be dotted, into the recipe with the name or path `recipe`.

    Example:
        >>> read_config("agl_high", {"model.wager.dropout": 0.2}).settings["model"]["wager"]["dropout"]
        0.2
    """
    config = read_recipe(find_recipe(recipe))
    layer = parse_layer(overrides, config)
    check_overrides(layer)
    return merge_layer(config, layer, Path())


def read_recipe(path: Path | None, reads_sweep: bool = True) -> UnresolvedConfig:
    """Merge the file at `path` into the recipes that it extends."""
    contents: dict[Path, tuple[Tree, Path]] = {}
    while path:
        if path.resolve() in contents:
            raise RecipeError(f"extends: {path} extends itself.")
        content = read_yaml(path)
        if path.with_name("run.json").is_file():
            from metacog.storage.migration import migrate_recipe  # imports torch, which `lightning list` avoids

            content = migrate_recipe(path, content)
        contents[path.resolve()] = content, path.parent
        base = content.pop("extends", None)
        path = None if base is None else find_recipe(str(base), path.parent)
    config = UnresolvedConfig()
    for content, directory in reversed(contents.values()):
        layer = parse_layer(content, config)
        config = merge_layer(config, layer if reads_sweep else Layer(layer.settings), directory)
    return config


def parse_layer(content: Mapping[str, Any], base: UnresolvedConfig, keys: tuple[str, ...] = KEYS) -> Layer:
    """Refuse the keys of `content` that are unknown or given twice. The keys of `base` serve as suggestions."""
    layer = Layer()
    for key, value in content.items():
        first, *rest = split_key(key)
        if first in ("test", "lesion") and first not in keys:
            raise RecipeError(f"{key}: applies to trained weights. Use `lightning test`, not `lightning run`.")
        if first not in keys or first == "extends":
            valid = {*keys, *flatten_tree(base.settings)} - {"extends"}
            hint = suggest_choice(f"model.{key}" if f"model.{key}" in valid else key, sorted(valid))
            raise RecipeError(f"{key}: unknown key. {hint}")
        if first != "sweep":
            layer.settings = merge_disjoint(layer.settings, normalize_tree(nest_value(key, value)))
        elif not rest and not isinstance(value, Mapping | None):
            raise RecipeError("sweep: must map keys to lists of values, as in {model.setting: [1, 6]}.")
        elif not rest and not value:
            layer.clears_sweep = True
        else:
            for name, axis in normalize_tree({".".join(rest): value} if rest else value).items():
                if (swept_key := ".".join(split_key(name))) in layer.axes:
                    raise RecipeError(f"sweep: {swept_key} is given twice.")
                check_axis(swept_key, axis, "lesion" in keys)
                layer.axes[swept_key] = axis
    return layer


def check_overrides(layer: Layer) -> None:
    """Refuse an override that every value of an axis in the same `layer` would replace."""

    def list_keys(tree: Tree) -> set[str]:
        return {key.removesuffix(".class_path") for key in flatten_tree(tree)}

    for key, axis in layer.axes.items():
        swept_keys = [list_keys(nest_value(key, value)) for value in label_values(axis or []).values()]
        if swept_keys and (replaced := list_keys(layer.settings).intersection(*swept_keys)):
            raise RecipeError(f"{min(replaced)}: is both set and swept. Give one of the two.")


def merge_layer(config: UnresolvedConfig, layer: Layer, directory: Path) -> UnresolvedConfig:
    """`layer` on top of `config`. The layer's paths are relative to `directory`."""
    changes = dict(layer.settings)
    published = changes.pop("published", MISSING)
    settings = merge_trees(config.settings, changes)
    inherited = {} if layer.clears_sweep else config.sweep
    sweep = {key: update_axis(axis, get_value(changes, key)) for key, axis in inherited.items()}
    included: list[Publication] = []
    for key, axis in layer.axes.items():
        if axis is None:
            sweep.pop(key, None)
        elif isinstance(axis, dict):
            sweep[key], publications = include_recipes(axis, directory)
            included += publications
        elif isinstance(known := sweep.get(key), dict) and all(get_label(value) in known for value in axis):
            sweep[key] = {label: known[label] for label in map(get_label, axis)}
        else:
            sweep[key] = axis
    check_null_slots(changes, sweep)
    if published is MISSING:
        return UnresolvedConfig(settings, sweep, (*config.publications, *included))
    own = [] if published is None else [Publication(*parse_published(published), settings, sweep)]
    return UnresolvedConfig(settings, sweep, (*own, *included))


def update_axis(axis: Axis, change: Any) -> Axis:
    """Apply a later layer's `change` of a swept key: arguments go to every value, and a value replaces them all."""
    if isinstance(change, dict):
        return {label: merge_trees(value, change, keeps_null=True) for label, value in label_values(axis).items()}
    return axis if change is MISSING else [change]


def include_recipes(axis: dict[Any, Any], directory: Path) -> tuple[Axis, list[Publication]]:
    """Merge each value that has `extends` into that recipe's model, and return those recipes' publications too."""
    read_base = cache(lambda name: read_recipe(find_recipe(name, directory), reads_sweep=False))
    axis, publications = dict(axis), []
    for label, value in axis.items():
        if isinstance(value, dict) and "extends" in value:
            base = read_base(str(value["extends"]))
            axis[label] = merge_trees(base.settings.get("model"), replace_value(value, "extends", MISSING))
            for publication in base.publications:
                publications.append(replace(publication, rows=[{"model": label} | row for row in publication.rows]))
    return axis, publications


def check_null_slots(changes: Tree, sweep: Sweep) -> None:
    """Refuse a null slot in `changes` that `sweep` would fill again, by setting one of its arguments."""
    for slot, value in flatten_tree(changes).items():
        if is_null(value) and slot not in sweep and (keys := [key for key in sweep if key.startswith(f"{slot}.")]):
            raise RecipeError(f"{slot}: is null, but {keys[0]} is swept. Remove it with `sweep.{keys[0]}: null`.")
