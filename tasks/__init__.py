"""The experiments, each a LightningModule, and the classifier's datasets and shifts."""

from .classifier.data import Arrays, Digits, MnistSubset
from .classifier.model import Classifier
from .classifier.shifts import GaussianNoise, Masking, Occlusion, Rotation, Shift
from .continual.baselines import ElasticDistiller, ExperienceReplay
from .continual.consolidation import Consolidation, PreferenceDistiller
from .continual.model import Continual
from .continual.rehearsal import Rehearsal
from .discrimination.model import Discrimination
from .marl.model import MultiAgent
from .nback.model import NBack
from .perception.blindsight import Blindsight
from .perception.grammar import ArtificialGrammar
from .sarl.agent import SingleAgent
from .self_model.model import SelfModel

__all__ = [
    "Arrays",
    "ArtificialGrammar",
    "Blindsight",
    "Classifier",
    "Consolidation",
    "Continual",
    "Digits",
    "Discrimination",
    "ElasticDistiller",
    "ExperienceReplay",
    "GaussianNoise",
    "Masking",
    "MnistSubset",
    "MultiAgent",
    "NBack",
    "Occlusion",
    "PreferenceDistiller",
    "Rehearsal",
    "Rotation",
    "SelfModel",
    "Shift",
    "SingleAgent",
]
