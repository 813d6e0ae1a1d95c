"""The defaults under which runs of format 1 were trained, where they differ from today's.

Stored settings omit newer arguments, and those that a user's subclass inherits or passes by itself. Migration adds
`defaults_of_format: 1` to them. Every task accepts that keyword. While it is constructed, the library's constructors
then take these values for the arguments that their callers omit.
"""

from collections.abc import Callable
from typing import Any

DEFAULTS_KEY = "defaults_of_format"

FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "Learner": {"channels": 16, "actors": 16, "batch": 64, "round": 8, "replay": 100_000, "gamma": 0.97, "n_step": 2}
    | {"double": True, "action_gap": 0.7, "target_period": 32, "learning_rate": 3e-3, "adam_epsilon": 1e-2}
    | {"anneal_to": 0.1, "final_epsilon": 0.03, "exploration_frames": 100_000, "holding": 0.25}
    | {"pooled_channels": 0, "dueling": False, "frames_per_update": 1024, "sequence": 1, "trace_decay": 1.0}
    | {"target_epsilon": 0.0, "priority_exponent": 0.0, "weight_decay": 0.0, "wager_share": 1.0, "preprocess": False},
    "Continual": {"evaluation_frames": 50_000, "rehearsal_weight": 0.0, "review": 6000}
    | {"rehearsal": {"class_path": "metacog.tasks.Rehearsal"}, "evaluations": 1},
    "MultiAgent": {"preprocess": False},
    "Classifier": {"evidence": [], "store": None, "perturbed": 0.0},
}
"""By the class that defines the constructor. A task's class is given as a tree, since the framework imports none."""


def get_format_1_defaults(constructor: Callable[..., object]) -> dict[str, Any]:
    """The entry of `FORMAT_1_DEFAULTS`, which is empty for a user's `constructor`."""
    is_in_library = getattr(constructor, "__module__", "").startswith("metacog.")
    return FORMAT_1_DEFAULTS.get(constructor.__qualname__.removesuffix(".__init__"), {}) if is_in_library else {}
