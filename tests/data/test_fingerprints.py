import numpy as np
import pytest

from benchmarks.score_validity import RE_ENCODINGS, write_copies
from tests.helpers import SHARED, build_image, needs_real_data, save_image
from uw_d2.data.fingerprints import compute_fingerprints, match_fingerprints
from uw_d2.structures.dataset import Sample

SIZE = 360, 640


def build_sample(path):
    return Sample(path, SIZE, (), path)


def test_re_encoded_and_resized_copies_match_and_other_images_do_not(tmp_path):
    samples = [
        build_sample(save_image(tmp_path / f"{seed}.png", build_image(seed, SIZE) // 2 + 60))
        for seed in range(10)
    ]
    copies = [copy for _, copy in write_copies(samples, RE_ENCODINGS, tmp_path)]
    assert match_fingerprints(copies, compute_fingerprints(samples[:7])) == [True] * 7 + [False] * 3


def test_fixed_camera_frames_that_differ_by_a_small_animal_do_not_match(tmp_path):
    samples = []
    for x in range(20, 620, 60):
        frame = build_image(0, SIZE) // 4 + 100
        frame[200:212, x : x + 24] -= 40
        samples.append(build_sample(save_image(tmp_path / f"{x}.jpg", frame)))
    matches = match_fingerprints(samples, compute_fingerprints(samples[:1]))
    assert np.flatnonzero(matches).tolist() == [0]


@needs_real_data
@pytest.mark.parametrize("name", ["urpc", "deepfish"])
def test_real_frames_match_their_copies_but_not_their_neighbors(name, tmp_path):
    samples = list(map(build_sample, sorted((SHARED / name / "train").glob("*.jpg"))[:28]))
    fingerprints = compute_fingerprints(samples[::2])
    copies = [copy for _, copy in write_copies(samples[::2], RE_ENCODINGS, tmp_path)]
    assert all(match_fingerprints(copies, fingerprints))
    assert not any(match_fingerprints(samples[1::2], fingerprints))
