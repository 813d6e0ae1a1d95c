"""`lightning setup meltingpot`: install the substrates, without TensorFlow, JAX or the bots' download."""

import importlib.util
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from .errors import RecipeError, RunError

REQUIREMENT = "dm-meltingpot==2.4.1"  # pinned, because CACHED_DOWNLOAD is not part of its public interface
CACHED_DOWNLOAD = "meltingpot-assets-2.3.0.tar.gz"
FIRST_UNSUPPORTED_PYTHON = (3, 15)


def describe_missing_simulator() -> str | None:
    """Why dmlab2d, Melting Pot's simulator, cannot be imported; None if it is installed."""
    if importlib.util.find_spec("dmlab2d"):
        return None
    if sys.version_info >= FIRST_UNSUPPORTED_PYTHON:
        return f"Melting Pot needs Python 3.14, and has no build for Python 3.{sys.version_info.minor}."
    return (
        "Melting Pot needs metacog's extra `marl` (in a checkout: pip install '.[marl]'), "
        "which has builds for Linux with glibc 2.35 or later and for macOS."
    )


def require_meltingpot() -> None:
    """Raise `ValueError` for the argument `env` unless the substrates can be imported."""
    if cause := describe_missing_simulator():
        raise ValueError(f"env: {cause}")
    if not importlib.util.find_spec("meltingpot"):
        raise ValueError("env: Melting Pot's substrates are not installed. Run `lightning setup meltingpot`.")


def install_meltingpot() -> None:
    """Install with uv, which the extra `marl` provides, since an environment need not have pip."""
    if cause := describe_missing_simulator():
        raise RecipeError(cause)
    if importlib.util.find_spec("meltingpot"):
        print("Melting Pot is already installed, and is left unchanged.")
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        # The build looks in TMPDIR for an earlier download of the bots, and finds this empty archive.
        (assets := Path(temporary_directory, "assets")).mkdir()
        with tarfile.open(Path(temporary_directory, CACHED_DOWNLOAD), "w:gz") as archive:
            archive.add(assets, assets.name)
        installer = [sys.executable, "-P", "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
        environment = os.environ | {"TMPDIR": temporary_directory}
        process = subprocess.run([*installer, "--no-deps", "--no-cache", REQUIREMENT], env=environment)
    if process.returncode:
        raise RunError(f"Installing {REQUIREMENT} failed with exit status {process.returncode}.")
    print("Installed Melting Pot's substrates. Its bots and scenarios are left out, so `pip check` reports them.")
