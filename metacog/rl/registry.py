"""Creating Gymnasium environments by id."""

from typing import Any

import gymnasium as gym

from metacog.errors import suggest_choice


def make_registered(name: str, *other_names: str, **options: Any) -> gym.Env[Any, Any]:
    """`gymnasium.make(name, **options)`. The error for an unknown `name` suggests an id or one of `other_names`."""
    try:
        return gym.make(name, **options)
    except gym.error.UnregisteredEnv:
        hint = suggest_choice(name, [*other_names, *gym.registry])
        raise ValueError(f"env: {name!r} is not a known environment. {hint}") from None
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"env: {name!r} cannot be made: {error}") from None
