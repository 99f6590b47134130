"""Estimates of mean count and cover from the verified frames of an audit: ``estimates.csv``."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uw_d2.survey.audit_sample import AuditFrame
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.estimation import COVER_UNIT, MIN_SAMPLE_SIZE, estimate_mean
from uw_d2.survey.manifest import Survey
from uw_d2.utils.numeric import round_significant

type Measure = Literal["mean_count", "cover_percent"]

_COLUMNS = (
    *("site", "class", "measure", "predicted", "estimate", "low", "high"),
    *("checked_frames", "frames", "slope", "note"),
)
_MAX_Z_SCORE = 3
_SELECTIVE_NOTE = (
    "frames were not skipped at random, so those after the first skipped one are unused"
)


@dataclass(frozen=True)
class Estimate:
    """A row of ``estimates.csv``: the mean of one class over the sampled frames of a site.

    Attributes:
        site: ``None`` for the whole survey.
        label: The class.
        measure: Instances per frame, or percent cover.
        predicted: The model's mean.
        estimate: The mean, corrected for the model's bias. ``None`` with too few checked frames.
        low: The lower end of its 95% interval.
        high: The upper end.
        checked_count: The verified frames that it uses.
        total_count: The frames that it is the mean of.
        slope: The weight of the model's output in it: PPI++'s lambda.
        note: Why verified frames are unused, or too few.
    """

    site: str | None
    label: str
    measure: Measure
    predicted: float
    estimate: float | None
    low: float | None
    high: float | None
    checked_count: int
    total_count: int
    slope: float | None = None
    note: str = ""

    def build_row(self) -> dict[str, Any]:
        """Return the cells of ``estimates.csv`` by column, rounded to six significant digits."""
        cells = (round_significant(x) if isinstance(x, float) else x for x in vars(self).values())
        return dict(zip(_COLUMNS, cells, strict=True))

    def compute_required_frame_count(self, half_width: float) -> int | None:
        """Return about how many checked frames give ``half_width``, or ``None`` if unknown."""
        if self.low is None or self.high is None or self.low == self.high:
            return None if self.low is None else self.checked_count
        # Checking all frames leaves no error in a count, but does in the points of cover.
        floor = 1 / self.total_count if self.measure == "mean_count" else 0
        variance_ratio = (2 * half_width / (self.high - self.low)) ** 2
        inverse_count = variance_ratio * (1 / self.checked_count - floor) + floor
        return math.ceil(round(1 / max(inverse_count, 1 / self.total_count), 6))


class _Series(NamedTuple):
    """The values of one class in the drawn frames. ``verified`` is NaN in an unchecked frame."""

    label: str
    measure: Measure
    verified: NDArray[np.float64]
    predicted: NDArray[np.float64]


def compute_estimates(survey: Survey, frames: Sequence[AuditFrame]) -> list[Estimate]:
    """Return the estimates for all of ``survey``, then for each site.

    ``frames`` is the audit's sample, in drawing order.
    """
    groups: dict[str | None, list[Deployment]] = {None: survey.deployments}
    for deployment in survey.deployments:
        if deployment.site is not None:
            groups.setdefault(deployment.site, []).append(deployment)
    positions = np.array([frame.position for frame in frames])
    all_series = [*_iterate_count_series(frames), *_iterate_cover_series(survey, frames)]
    estimates = []
    for site, deployments in groups.items() if frames else ():
        names = {deployment.name for deployment in deployments}
        in_site = np.array([frame.video in names for frame in frames])
        for label, measure, verified, predicted in all_series:
            series = _Series(label, measure, verified[in_site], predicted[in_site])
            estimate = _estimate_series(series, positions[in_site], survey, deployments)
            estimates.append(replace(estimate, site=site))
    return estimates


def _iterate_count_series(frames: Sequence[AuditFrame]) -> Iterator[_Series]:
    """A class that a person added is predicted by the count of all classes."""
    for label in dict.fromkeys(key for frame in frames for key in frame.predicted | frame.verified):
        verified, predicted = [], []
        for frame in frames:
            is_checked = frame.predicted.keys() <= frame.verified.keys()
            verified.append(frame.verified.get(label, 0 if is_checked else math.nan))
            predicted.append(frame.predicted.get(label, sum(frame.predicted.values())))
        yield _Series(label, "mean_count", np.array(verified, float), np.array(predicted, float))


def _iterate_cover_series(survey: Survey, frames: Sequence[AuditFrame]) -> Iterator[_Series]:
    verified_labels = [[point.verified for point in frame.points] for frame in frames]
    predicted_labels = [[point.predicted for point in frame.points] for frame in frames]
    added_labels = (label for labels in verified_labels for label in labels if label)
    for label in dict.fromkeys([*survey.semantic_classes, *added_labels]):
        verified = [_compute_percentage(label, labels) for labels in verified_labels]
        predicted = [_compute_percentage(label, labels) for labels in predicted_labels]
        yield _Series(label, "cover_percent", np.array(verified), np.nan_to_num(predicted))


def _compute_percentage(label: str, labels: Sequence[str | None]) -> float:
    return 100 * labels.count(label) / len(labels) if labels and all(labels) else math.nan


def _estimate_series(
    series: _Series, positions: NDArray[np.int64], survey: Survey, deployments: Sequence[Deployment]
) -> Estimate:
    is_cover = series.measure == "cover_percent"
    classes = survey.semantic_classes if is_cover else survey.instance_classes
    tables = [item.index.cover if is_cover else item.index.counts for item in deployments]
    total_count = sum(map(len, tables))
    means = np.sum([table.sum(0) for table in tables], axis=0) / total_count
    if series.label in classes:
        model_mean = predicted_mean = float(means[classes.index(series.label)])
    else:
        model_mean, predicted_mean = 0.0, 0.0 if is_cover else float(means.sum())

    is_used, note = ~np.isnan(series.verified), ""
    if _is_selective(is_used, positions, series.predicted):
        is_used, note = np.logical_and.accumulate(is_used), _SELECTIVE_NOTE
    indices = np.flatnonzero(is_used)[positions[is_used].argsort()]
    header, counts = (None, series.label, series.measure, model_mean), (len(indices), total_count)
    verified, predicted = series.verified[indices], series.predicted[indices]
    if len(indices) == total_count and not is_cover:
        mean = float(verified.mean())
        return Estimate(*header, mean, mean, mean, *counts)
    if len(indices) < MIN_SAMPLE_SIZE:
        note = note or f"needs at least {MIN_SAMPLE_SIZE} checked frames"
        return Estimate(*header, None, None, None, *counts, note=note)
    parameters = (0, COVER_UNIT, 100) if is_cover else (len(indices) / total_count,)
    result = estimate_mean(verified, predicted, predicted_mean, *parameters)
    return Estimate(*header, result.value, result.low, result.high, *counts, result.slope, note)


def _is_selective(
    is_checked: NDArray[np.bool_], positions: NDArray[np.int64], predicted: NDArray[np.float64]
) -> bool:
    """Return whether the checked frames depend on the timeline or the predictions.

    Then they are not a random sample, as when a person has sorted the table and done half of it.
    All arrays are in drawing order.
    """
    if np.array_equal(is_checked, np.logical_and.accumulate(is_checked)):
        return False
    size, checked_count = len(is_checked), int(is_checked.sum())
    # The Wald-Wolfowitz test, of too few runs along the timeline.
    change_count = np.count_nonzero(np.diff(is_checked[positions.argsort()]))
    expected_count = 2 * checked_count * (size - checked_count) / size
    deviation = math.sqrt(expected_count * (expected_count - 1) / (size - 1))
    ranks = np.searchsorted(np.sort(predicted), predicted)
    correlation = np.corrcoef(is_checked, ranks)[0, 1] if np.ptp(ranks) else 0
    return bool(
        expected_count - change_count > _MAX_Z_SCORE * deviation
        or abs(correlation) * math.sqrt(size - 1) > _MAX_Z_SCORE
    )
