import pytest

from metacog import randomness


@pytest.fixture
def seed_generators():
    """Splits and initial weights are the same whichever tests ran before."""
    randomness.seed_all(0)
