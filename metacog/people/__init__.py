"""People's trials, and the signatures by which they are compared with networks."""

from metacog.metrics.signatures import compute_signatures
from metacog.report.signatures import plot_signature_tables, plot_signatures

from .importing import import_trials, read_imported_trials
from .options import ImportOptions
from .reading import read_trials

__all__ = [
    "ImportOptions",
    "compute_signatures",
    "import_trials",
    "plot_signature_tables",
    "plot_signatures",
    "read_imported_trials",
    "read_trials",
]
