"""The options of `read_trials` and `lightning import`, and the column names that are recognised without them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

NO_COLUMN = "none"
KNOWN_NAMES = {
    "subject": ("Subj_idx", "Subject", "Subject_idx", "Subject_id", "Subj", "Participant", "Participant_id"),
    "stimulus": ("Stimulus", "Stimuli", "Stim"),
    "response": ("Response", "Responses", "Resp", "Choice"),
    "correct": ("Accuracy", "Correct", "Acc"),
    "confidence": ("Confidence", "Rating", "Conf"),
    "reaction_time": ("Reaction_time", "RT_dec", "RT_decision", "RT_decConf", "RT", "Response_time"),
    "strength": ("Strength", "Contrast", "Coherence", "Ease", "DotDiff", "SOA", "diffCond"),
    "difficulty": ("Difficulty",),
    "emphasis": ("Emphasis",),
    "positive_evidence": ("Positive_evidence",),
}
"""The names of each role's column, in order of preference. Letter case and punctuation are ignored."""


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """How to read a file. A column option is by default one of `KNOWN_NAMES`, and "none" means no column.

    Args:
        subject: The column of subjects' names. With "none", the file is one subject.
        stimulus: The column of the two stimulus classes.
        response: The column of responses. Without it, they follow from `stimulus` and `correct`.
        correct: A column that is 1 for a correct response and 0 for an error. It is checked against the responses.
        confidence: The column of confidence in the response given.
        reaction_time: The column of decision times, in any unit.
        strength: A column in which a higher value is an easier trial.
        difficulty: Instead of `strength`, a column in which a higher value is a harder trial.
        emphasis: The column of a manipulation of speed against accuracy.
        positive_evidence: The column of a manipulation of the evidence for both choices, at equal accuracy.
        conditions: Columns whose combinations of values are scored separately.
        where: The value, or the values, that a column must have for a row to be read.
        responses: The stimulus code for which each response code is correct.
        missing: Further codes of a missed trial, each as "VALUE" or "COLUMN=VALUE".
        scale: How confidence is coded: "ascending", "descending", "signed" (from sure of one response to sure of
            the other), or its labels from the least confident to the most, separated by commas.
        levels: The number of ratings for meta-d′. By default that of the scale, or 4 for a slider.
    """

    subject: str | None = None
    stimulus: str | None = None
    response: str | None = None
    correct: str | None = None
    confidence: str | None = None
    reaction_time: str | None = None
    strength: str | None = None
    difficulty: str | None = None
    emphasis: str | None = None
    positive_evidence: str | None = None
    conditions: str | Sequence[str] = ()
    where: Mapping[str, Any] = field(default_factory=dict)
    responses: Mapping[Any, Any] = field(default_factory=dict)
    missing: Any = ()
    scale: str | None = None
    levels: int | None = None


def list_values(values: Any) -> list[str]:
    """An option that takes one value or several, as a list of text."""
    return list(map(str, values if isinstance(values, list | tuple | set | range) else [values]))
