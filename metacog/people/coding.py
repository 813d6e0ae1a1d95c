"""From a file's codes to stimuli, responses, confidence and strength. An ambiguous code raises RecipeError.

Arguments are columns of `normalize_code`'s text, named as in the file and indexed by row number.
"""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from metacog.errors import RecipeError, join_truncated
from metacog.metrics import ratings

from .parsing import normalize_code, parse_number, parse_numbers, reject_rows, sort_naturally

MAX_SCALE_POINTS, SLIDER_LEVELS = 11, 4
MAX_MISSING_CODE = -9
POSITIVE_MISSING_CODES = {9, 77, 88, 97, 98, 99, 777, 888, 997, 998, 999, 9999}
MAX_DISAGREEMENT_RATE = 0.05
MIN_Z_SCORE = 4
MIN_RESPONSE_COUNT = 25
CODE_ADVICE = "Use --missing if it marks a missed trial, --scale ascending if it is a rating"
SCALES = ("ascending", "descending", "signed")


def find_missed_responses(stimulus: pd.Series, response: pd.Series, confidence: pd.Series) -> list[str]:
    """The response codes that can only mean a missed trial.

    Each is negative or "none", and leaves two other responses. It is no stimulus, or it never has a confidence.
    """
    stimuli, responses = set(stimulus), list(response.unique())
    if len(responses) > MAX_SCALE_POINTS:
        return []
    codes = [
        code
        for code in responses
        if (code == "none" or parse_number(code) < 0)
        and (code not in stimuli or (confidence[response == code] == code).all())
    ]
    return codes if len(responses) - len(codes) >= 2 else []


def find_missed_ratings(confidence: pd.Series) -> list[str]:
    """The confidence codes that can only mean a missed trial: "none", and negative integers apart from the scale."""
    numbers = pd.Series(list(map(parse_number, codes := confidence.unique())), codes)
    scale, negatives = np.sort(numbers[numbers >= 0]), numbers[numbers < 0]
    if len(scale) < 2:
        return ["none"]
    is_apart = (negatives <= MAX_MISSING_CODE) & (-negatives > 2 * scale[-1])
    if (~is_apart).sum() == 1:
        is_apart |= len(scale) > MAX_SCALE_POINTS or scale[0] - negatives.max() > np.diff(scale).max() * 1.001
    return ["none", *negatives.index[is_apart & (negatives % 1 == 0)]]


def reject_further_classes(codes: pd.Series, role: str) -> None:
    counts = codes.value_counts()
    reject_rows(
        codes,
        ~codes.isin(counts.index[:2]),
        f"is one of {len(counts):,} {role} classes ({list_codes(codes)}), and the analysis needs two. Use --missing if "
        f"it marks a missed trial, --where to select trials, or --{role} to name another column.",
    )


def list_codes(codes: pd.Series) -> str:
    return join_truncated([code[:20] for code in sort_naturally(codes.unique()[:1000])], 6)


def code_judgements(
    stimulus: pd.Series,
    response: pd.Series | None,
    correct: pd.Series | None,
    responses: Mapping[str, str],
    notes: list[str],
) -> tuple[pd.Series, pd.Series]:
    """Whether each trial has the second stimulus class, and whether its response is correct.

    Args:
        stimulus: The stimulus codes.
        response: The response codes, if the file has them.
        correct: The file's own accuracy, if it has one.
        responses: The option `responses`.
        notes: Extended by what the user should know.
    """
    reject_further_classes(stimulus, "stimulus")
    classes = sort_naturally(stimulus.unique())
    if len(classes) < 2:
        reject_rows(stimulus, stimulus != "", "is the only stimulus class. Use --stimulus to name another column.")
    is_second = stimulus == classes[1]
    if response is None:
        assert correct is not None
        if responses:
            raise RecipeError("--responses: there is no column of responses. Name it with --response.")
        reject_rows(correct, ~correct.isin(["0", "1"]), "is not 0 or 1. Use --missing if it marks a missed trial.")
        return is_second, correct == "1"

    example = zip(sort_naturally(response.unique()[:2]), classes, strict=False)
    advice = f"Give each response's stimulus, as in --responses {' '.join(map('='.join, example))} or the reverse"
    if unknown := sorted(set(responses.values()) - set(classes)):
        raise RecipeError(f"--responses: {unknown[0]!r} is not a stimulus class ({list_codes(stimulus)}).")
    if unknown := sorted(set(responses) - set(response.unique())):
        raise RecipeError(f"--responses: {unknown[0]!r} is not a response code ({list_codes(response)}).")
    answer = response.replace(dict(responses))
    reject_further_classes(answer, "response")
    is_correct = answer == stimulus
    if correct is not None and not correct.isin(["0", "1", ""]).all():
        notes.append(f"Column {correct.name!r} is not used, since it has other values than 0 and 1.")
        correct = None
    if not answer.isin(classes).all():
        if correct is not None and not responses and (correct != "").all():
            implied_response = is_second == (correct == "1")
            if (implied_response.groupby(answer).nunique() == 1).all():
                notes.append(f"Column {correct.name!r} gives the stimulus class that each response code stands for.")
                return is_second, correct == "1"
        problem = f"is not a stimulus class ({list_codes(stimulus)}). {advice}, or use --missing."
        reject_rows(response, ~answer.isin(classes), problem)
    if correct is not None and (differs := (correct != "") & ((correct == "1") != is_correct)).any():
        problem = f"contradicts {stimulus.name!r} and {response.name!r} in {differs.sum():,} trial(s)"
        if differs.mean() > MAX_DISAGREEMENT_RATE:
            reject_rows(
                correct, differs, f"{problem}. Use --correct none to trust them, or --response none to trust it."
            )
        notes.append(f"Column {correct.name!r} {problem}, first in row {differs.idxmax()}, and is not used.")
    elif correct is None and not responses and is_below_chance(is_correct):
        problem = f"is an error, as are {1 - is_correct.mean():.0%} of the responses, so the codes may be swapped."
        reject_rows(response, ~is_correct, f"{problem} {advice}.")
    return is_second, is_correct


def is_below_chance(correct: pd.Series) -> bool:
    return (0.5 - correct.mean()) * 2 * len(correct) ** 0.5 > MIN_Z_SCORE


def describe_reversed_subjects(trials: pd.DataFrame) -> list[str]:
    """A note if some subjects are far below chance, as when the response keys were counterbalanced."""
    is_reversed = trials.groupby("subject")["correct"].agg(is_below_chance).astype(bool)
    names = is_reversed.index[is_reversed].to_series()
    note = f"{len(names):,} subject(s) are far below chance, so their response codes may be swapped: "
    return [f"{note}{list_codes(names)}."] if len(names) else []


def code_confidence(codes: pd.Series, scale: str | None, trials: pd.DataFrame) -> pd.Series:
    """Confidence as floats that rise with it. `trials` has the columns `subject`, `response` and `correct`."""
    if scale is not None and scale not in SCALES:
        ranks = {normalize_code(label): float(rank) for rank, label in enumerate(scale.split(","), start=1)}
        reject_rows(codes, ~codes.isin(ranks), f"is not in --scale {scale}. Give every label, or {', '.join(SCALES)}.")
        return codes.map(ranks)
    values = parse_numbers(codes, "Use --missing, or list the labels from the least confident, as in --scale low,high.")
    if scale != "ascending":
        reject_outlying_codes(codes, values)
    if scale is None:
        reject_ambiguous_scale(codes, values, trials)
    elif scale == "descending":
        return (values.min() + values.max() - values).round(12)
    elif scale == "signed":
        return (values - (0 if values.min() < 0 else (values.min() + values.max()) / 2)).abs().round(12)
    return values


def reject_outlying_codes(codes: pd.Series, values: pd.Series) -> None:
    """Refuse the values above the widest gap, if they are one outlier or the usual codes of a missed trial."""
    if len(distinct := np.unique(values)) < 3:
        return
    scale, outliers = np.split(distinct, [np.diff(distinct).argmax() + 1])
    is_outlier = len(scale) > 2 and len(outliers) == 1 and outliers[0] - scale[-1] > np.ptp(scale)
    if is_outlier or (1 < len(scale) <= MAX_SCALE_POINTS and POSITIVE_MISSING_CODES.issuperset(outliers)):
        problem = f"is far above the other values, {scale[0]:g} to {scale[-1]:g}. {CODE_ADVICE}."
        reject_rows(codes, values > scale[-1], problem)


def reject_ambiguous_scale(codes: pd.Series, values: pd.Series, trials: pd.DataFrame) -> None:
    signed_advice = "--scale signed if the scale runs from sure of one response to sure of the other"
    reject_rows(codes, values < 0, f"is negative. {CODE_ADVICE}, or {signed_advice}.")
    distinct = np.unique(values)
    ranges = values.groupby(trials["response"]).agg(["min", "max", "size"])
    is_sampled = len(ranges) == 2 and len(distinct) > 2 and ranges["size"].min() >= MIN_RESPONSE_COUNT
    if is_sampled and ranges["min"].max() >= ranges["max"].min():
        problem = f"is in a range that only one response has. Use {signed_advice}, or else --scale ascending."
        reject_rows(codes, values > ranges["max"].min(), problem)
    if compute_trend(values, trials) < -MIN_Z_SCORE:
        problem = "is the highest value, but errors have higher values than correct responses. Use --scale descending "
        reject_rows(codes, values == distinct[-1], problem + "if it is the least confident, or else --scale ascending.")


def rate_confidence(confidence: pd.Series, groups: list[pd.Series], levels: int | None) -> tuple[pd.Series, int]:
    """Ratings from 1, and their number. A scale of at most `levels` points is kept, and a finer one is binned.

    The bins are the quantiles of each of `groups`, as they are for each network.
    """
    points = np.unique(rounded := confidence.round(12))  # 0.6 and 0.6000000000000001 are one rating
    if (points == points.round()).all() and np.ptp(points) < (levels or MAX_SCALE_POINTS):
        points = np.arange(points[0], points[-1] + 1)  # with any rating that nobody used
    levels = levels or (max(len(points), 2) if len(points) <= MAX_SCALE_POINTS else SLIDER_LEVELS)
    if len(points) <= levels:
        return pd.Series(1 + points.searchsorted(rounded), confidence.index), levels
    return confidence.groupby(groups).transform(lambda values: ratings(values.to_numpy(), levels)).astype(int), levels


def code_strength(
    values: pd.Series, is_difficulty: bool, is_named: bool, trials: pd.DataFrame, notes: list[str]
) -> pd.Series:
    """Unsigned strength, which is higher for easier trials. Difficulty is reflected within its range.

    Files disagree on the direction of "Difficulty", so unless the column `is_named`, a clear trend in accuracy decides.
    """
    if sorted(np.sign(values[values != 0]).groupby(trials["stimulus"]).mean()) == [-1, 1]:  # the sign is the stimulus
        values = values.abs()
    if not is_named and abs(trend := compute_trend(values, trials)) > MIN_Z_SCORE:
        is_difficulty = trend < 0
    direction = "harder" if is_difficulty else "easier"
    notes.append(f"Strength is from column {values.name!r}, in which a higher value is taken to be {direction}.")
    return (values.min() + values.max() - values).round(12) if is_difficulty else values


def compute_trend(values: pd.Series, trials: pd.DataFrame) -> float:
    """The z score of the rank correlation of `values` with `correct` within subjects, or 0 if either is constant."""
    pairs = pd.DataFrame({"rank": values.rank(), "correct": trials["correct"]}).dropna()
    products = (pairs - pairs.groupby(trials["subject"]).transform("mean")).prod(axis=1)
    return products.sum() / (math.sqrt((products**2).sum()) or 1)
