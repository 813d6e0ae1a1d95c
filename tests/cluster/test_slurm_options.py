import pytest

import metacog
from metacog.runner.slurm import parse_options


def test_gpus_per_task_comes_with_a_task_count():
    assert {"gpus-per-task": 1, "ntasks": 1}.items() <= parse_options({"gpus_per_task": 1}).items()


@pytest.mark.parametrize("options", ["short\necho", {"comment": "a\rb"}, {"mem=1\necho": True}])
def test_an_option_cannot_add_a_line_to_the_batch_script(options):
    with pytest.raises(metacog.RecipeError, match=r"one line|not the name"):
        parse_options(options)


def test_slurm_is_refused_without_sbatch(run_invalid_recipe, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "there is no sbatch here" in run_invalid_recipe("agl_low", "--slurm short")
