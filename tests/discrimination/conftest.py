import pytest

import metacog


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """One briefly trained network."""
    model = {"updates": 200, "cascade": {"ticks": 12}, "tick_noise": 3, "test_trial_count": 40_000}
    overrides = {"seeds": 1, "cohort": 1, "model": model}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("metacog.report.publish.write_page", lambda *_: None)
        return metacog.run("discrimination", overrides, tmp_path_factory.mktemp("discrimination"), quiet=True)
