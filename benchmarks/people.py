"""Times `lightning import` on simulated files, or compares its scores with scikit-learn's and metadpy's on real ones.

    OMP_NUM_THREADS=1 python benchmarks/people.py
    OMP_NUM_THREADS=1 python benchmarks/people.py data.csv  # in the Confidence Database's layout, with ratings 1 to 4

The comparison needs metadpy, as benchmarks/meta_d.py does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def write_simulated_file(path: Path, trial_count: int, subject_count: int) -> None:
    rng = np.random.default_rng(0)
    stimulus, difficulty = rng.integers(2, size=trial_count), rng.integers(1, 7, trial_count)
    evidence = rng.normal((2 * stimulus - 1) * 2 / difficulty)
    columns = {
        "Subj_idx": np.arange(trial_count) * subject_count // trial_count,
        "Stimulus": stimulus + 1,
        "Response": (evidence > 0) + 1,
        "Confidence": np.tanh(abs(evidence) * rng.lognormal(0, 0.4, trial_count)),
        "RT_dec": rng.lognormal(-0.2 * abs(evidence), 0.3),
        "Difficulty": difficulty,
        "Orientation": rng.normal(size=trial_count),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def time_import(directory: Path, trial_count: int, subject_count: int) -> None:
    write_simulated_file(path := directory / "trials.csv", trial_count, subject_count)
    command = [sys.executable, "-m", "metacog", "import", path, "--quiet", "--output", directory / "run"]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    assert status == 0
    print(
        f"{trial_count:,} trials of {subject_count:,} subjects: {time.perf_counter() - start:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )


def compare_scores(directory: Path, path: Path) -> None:
    from meta_d import fit_metadpy
    from metadpy.utils import trials2counts
    from sklearn.metrics import roc_auc_score

    from metacog.people import import_trials

    scores = import_trials(path, directory / "run", quiet=True).table.set_index(["subject", "metric"])["value"]
    rows = []
    for subject, trials in pd.read_csv(path).query("Response > 0").groupby("Subj_idx"):
        correct = (trials.Stimulus == trials.Response).astype(int)
        columns = {"Stimuli": trials.Stimulus - 1, "Accuracy": correct, "Confidence": trials.Confidence}
        auroc = roc_auc_score(correct, trials.Confidence)
        meta_d = fit_metadpy(np.array(trials2counts(data=pd.DataFrame(columns), nRatings=4)))
        rows.append([subject, auroc - scores[str(subject), "type2_auroc"], meta_d, scores[str(subject), "meta_d"]])
    table = pd.DataFrame(rows, columns=["subject", "auroc_difference", "metadpy", "metacog"])
    differences = (table.metadpy - table.metacog).abs()
    print(
        f"{path.name}: {len(table)} subjects; AUROC differs by at most {table.auroc_difference.abs().max():.0e}; "
        f"meta-d′ by at most {differences.max():.0e} over {differences.count()}; "
        f"no value in metacog for {table.metacog.isna().sum()}, in metadpy for {table.metadpy.isna().sum()}"
    )
    if (differences > 0.001).any():
        print(table[differences > 0.001])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    files = parser.parse_args().files
    for path in files:
        with tempfile.TemporaryDirectory() as directory:
            compare_scores(Path(directory), path)
    for sizes in [] if files else [(100_000, 100), (1_000_000, 1000), (1_000_000, 20_000)]:
        with tempfile.TemporaryDirectory() as directory:
            time_import(Path(directory), *sizes)


if __name__ == "__main__":
    main()
