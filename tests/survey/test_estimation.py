import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ppi_py import ppi_mean_pointestimate

from benchmarks.audits import compute_coverage, draw_samples, simulate_count_audits
from uw_d2.survey.estimation import compute_draw_priorities, estimate_mean

FRAME_COUNT = 600


@pytest.fixture(scope="module")
def samples():
    return draw_samples([250, 350], 60, 1000, np.random.default_rng(0))


def draw_counts(mean, clumping, generator):
    return generator.negative_binomial(clumping, clumping / (clumping + mean), FRAME_COUNT) * 1.0


@pytest.mark.parametrize("model", ["good", "misses half", "useless", "blind"])
@pytest.mark.parametrize(("mean", "clumping"), [(5, 2), (1, 0.5), (0.03, 0.05)])
def test_intervals_cover_the_true_mean(samples, mean, clumping, model):
    generator = np.random.default_rng(1)
    truth = draw_counts(mean, clumping, generator)
    predicted = {
        "good": generator.binomial(truth.astype(int), 0.9)
        + generator.poisson(mean / 10, len(truth)),
        "misses half": generator.binomial(truth.astype(int), 0.5),
        "useless": draw_counts(mean, clumping, generator),
        "blind": np.zeros(len(truth)),
    }[model]
    estimates = simulate_count_audits(truth, predicted, samples)
    assert compute_coverage(truth.mean(), estimates) >= 0.94


def test_good_model_narrows_the_interval(samples):
    generator = np.random.default_rng(2)
    truth = draw_counts(5, 2, generator)
    estimates = simulate_count_audits(truth, generator.binomial(truth.astype(int), 0.9), samples)
    plain_width = 2 * 2.0 * truth.std() * np.sqrt(0.9 / 60)
    assert np.mean([estimate.high - estimate.low for estimate in estimates]) < plain_width / 4
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(truth.mean(), 0.005)


@pytest.mark.parametrize("seed", range(5))
def test_point_estimate_matches_ppi_python(seed):
    generator = np.random.default_rng(seed)
    truth = draw_counts(5, 2, generator)
    predicted = generator.binomial(truth.astype(int), 0.8) + generator.poisson(1.0, len(truth))
    estimate = estimate_mean(truth[:60], predicted[:60], predicted.mean())
    expected = ppi_mean_pointestimate(truth[:60], predicted[:60], predicted, lam=estimate.slope)
    assert estimate.value == pytest.approx(expected.item())
    assert estimate.slope == pytest.approx(np.polyfit(predicted[:60], truth[:60], 1)[0], abs=0.002)


def test_every_frame_is_drawn_equally_often(samples):
    frequencies = np.bincount(np.concatenate(samples), minlength=FRAME_COUNT) / len(samples)
    assert abs(frequencies - 0.1).max() < 4.5 * np.sqrt(0.1 * 0.9 / len(samples))
    assert frequencies[:250].mean() == pytest.approx(0.1, abs=0.001)


@given(st.integers(0, 2**64 - 1), st.integers(0, 6), st.integers(0, 1000))
def test_each_block_of_frames_has_one_priority_in_each_stratum(seed, level, block_index):
    size = 2**level
    numbers = block_index * size + np.arange(size)
    priorities = compute_draw_priorities(seed, numbers)
    assert sorted((priorities * size).astype(int)) == list(range(size))
    assert compute_draw_priorities(seed, numbers[-1:]) == priorities[-1]


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), min_size=5), st.floats(0, 50))
def test_interval_is_ordered_and_not_empty(pairs, predicted_mean):
    estimate = estimate_mean(*np.transpose(pairs), predicted_mean)
    assert 0 <= estimate.low <= estimate.value < estimate.high < np.inf
