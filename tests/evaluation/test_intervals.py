import math

import numpy as np
import pytest
from scipy import stats

from benchmarks.score_validity import simulate_coverage
from uw_d2.evaluation.intervals import compute_proportion_interval, compute_ratio_interval


@pytest.mark.parametrize(("success_count", "total"), [(0, 1), (2, 2), (0, 9), (3, 10), (70, 80)])
def test_one_instance_per_image_gives_clopper_pearson(success_count, total):
    actual = compute_proportion_interval(np.arange(total) < success_count, np.ones(total))
    assert actual == pytest.approx(tuple(stats.binomtest(success_count, total).proportion_ci()))


def test_two_images_without_errors_give_wide_intervals_at_any_instance_count():
    assert compute_proportion_interval([50, 50], [50, 50]) == pytest.approx((0.025**0.5, 1))
    low, high = compute_ratio_interval([50, 50], [50, 50])
    assert low < 0.5 and 2 < high < math.inf


def test_undefined_ratios_have_no_interval():
    assert np.isnan(compute_proportion_interval([0, 0], [0, 0])).all()
    assert np.isnan(compute_ratio_interval([3, 1], [0, 0])).all()
    assert compute_ratio_interval([0, 0], [3, 1])[0] == 0


def test_large_sample_agrees_with_bootstrap_over_images():
    random = np.random.default_rng(0)
    true = random.poisson(6, 2000)
    matched = random.binomial(true, random.beta(2, 1, 2000))
    predicted = matched + random.poisson(3, 2000)
    indices = random.integers(2000, size=(1000, 2000))
    for function, counts in (
        (compute_proportion_interval, matched),
        (compute_ratio_interval, predicted),
    ):
        expected = np.percentile(counts[indices].sum(1) / true[indices].sum(1), (2.5, 97.5))
        assert function(counts, true) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("image_count", [2, 10, 50])
@pytest.mark.parametrize(("recall", "concentration"), [(0.6, 100), (0.6, 1), (0.97, 0.5)])
def test_intervals_cover_population_values(image_count, recall, concentration):
    coverage = simulate_coverage(image_count, 6, recall, concentration, trial_count=300)
    assert min(coverage.values()) >= 0.93
