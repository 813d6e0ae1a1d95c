"""On a CUDA GPU: whole runs of `lightning run sarl` with 100 seeds, with their set-up, evaluation and report.

python benchmarks/sarl_gpu.py ['--model.setting 1 --model.env freeway' ...]
"""

import shlex
import subprocess
import sys
import tempfile
import time

from metacog import Results
from metacog.metrics import interval

VARIANTS = [
    "--model.setting 1",
    "--model.setting 6",
    "--trainer.precision bf16-mixed",
    "--trainer.precision 16-mixed",
]


def print_run_time(options: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "metacog", "run", "sarl", "--seeds", "100", "--trainer.accelerator", "cuda"]
        start = time.perf_counter()
        subprocess.run([*command, "--quiet", "--output", directory, *shlex.split(options)], check=True)
        seconds, (cell,) = time.perf_counter() - start, Results(directory).cells
    count, mean, low, _ = interval(cell.metrics["return"])
    rate = count * cell.settings["model"]["frames"] / seconds
    print(f"{options}: {seconds:.1f} s, {rate:,.0f} frames a second, return {mean:.1f} ± {mean - low:.1f}", *cell.notes)


if __name__ == "__main__":
    for variant in sys.argv[1:] or VARIANTS:
        print_run_time(variant)
