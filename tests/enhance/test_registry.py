import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reference import enhancers as reference_enhancers
from tests.helpers import SHARED, build_image, needs_real_data, run_python
from uw_d2.enhance import enhance, get_method_names, register_method, registry
from uw_d2.enhance.metrics import psnr
from uw_d2.enhance.registry import DEFAULT_METHOD, parse_enhancer
from uw_d2.errors import UserError
from uw_d2.media.image_io import read_image


def build_turbid_image(size):
    noise = np.random.default_rng(0).normal(0, 4, (*size, 3))
    return (
        (build_image(size=size) * (0.2, 0.5, 0.4) + (10, 80, 70) + noise)
        .clip(0, 255)
        .astype(np.uint8)
    )


images = arrays(np.uint8, st.tuples(st.integers(1, 20), st.integers(1, 20), st.just(3)))


@given(images)
def test_white_balance_matches_formula(rgb):
    means = rgb.mean((0, 1))
    expected = (rgb + (means[2] - means)).clip(0, 255)
    assert np.abs(enhance(rgb, "white_balance") - expected).max() <= 0.5001


def test_gray_world_matches_formula():
    rgb = (build_image() * (0.3, 1, 0.7)).astype(np.uint8)
    expected = (rgb * rgb.mean() / rgb.mean((0, 1))).clip(0, 255)
    assert np.abs(enhance(rgb, "gray_world") - expected).max() <= 0.5001


@given(images)
def test_lab_median_matches_formula(rgb):
    lab = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab).astype(float)
    lab[..., 1:] += 128 - np.median(lab[..., 1:], axis=(0, 1))
    expected = cv2.cvtColor(lab.clip(0, 255).round().astype(np.uint8), cv2.COLOR_Lab2RGB)
    assert np.array_equal(enhance(rgb, "lab_median"), expected)


@pytest.mark.parametrize(("name", "first_step"), [("wac", "white_balance"), ("lac", "lab_median")])
def test_wac_and_lac_equal_their_chained_steps(name, first_step):
    dehazed = enhance(enhance(build_image(), first_step), "dehaze")
    assert (
        np.abs(enhance(build_image(), name) - reference_enhancers.clahe(dehazed).astype(int)).max()
        <= 1
    )
    assert np.array_equal(
        enhance(build_image(), f"{first_step}+dehaze+clahe"), enhance(build_image(), name)
    )


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 9), st.floats(0.1, 40))
def test_clahe_matches_opencv(height, width, tiles, clip_limit):
    rgb = build_turbid_image(size=(height, width))
    expected = reference_enhancers.clahe(rgb, clip_limit, tiles).astype(int)
    assert np.abs(enhance(rgb, "clahe", clip_limit=clip_limit, tiles=tiles) - expected).max() <= 1


@pytest.mark.parametrize("size", [(120, 160), (482, 646)])
@pytest.mark.parametrize(
    ("name", "tolerance"), [("icm", 0.3), ("ucm", 0.3), ("rghs", 0.3), ("msrcr", 0.7), ("uie", 1.5)]
)
def test_pipelines_match_reference_implementations(name, tolerance, size):
    """UIE's reference stays in floating point, whereas the enhancer rounds between steps."""
    rgb = build_turbid_image(size=size)
    assert (
        np.abs(
            enhance(rgb, name) - reference_enhancers.REFERENCE_ENHANCERS[name](rgb).astype(int)
        ).mean()
        < tolerance
    )


@needs_real_data
@pytest.mark.parametrize("name", ["icm", "ucm", "rghs", "msrcr"])
@pytest.mark.parametrize("water_type", ["blue", "bluegreen", "green"])
def test_classical_methods_match_output_of_public_code(name, water_type):
    rgb, expected = (
        read_image(SHARED / f"enhance/golden/{directory}/{water_type}.png")
        for directory in ("input", name)
    )
    assert np.abs(enhance(rgb, name) - expected.astype(int)).mean() < 0.5


@needs_real_data
def test_default_method_has_highest_psnr_on_held_out_pairs():
    paths = sorted((SHARED / "enhance/lsui/raw").iterdir())[1::2]
    pairs = [
        (read_image(path), read_image(path.parents[1] / "reference" / path.name)) for path in paths
    ]
    mean_psnr = {
        method: np.mean([psnr(enhance(rgb, method), target) for rgb, target in pairs])
        for method in get_method_names()
    }
    assert max(mean_psnr, key=mean_psnr.get) == DEFAULT_METHOD


def test_default_method_limits_noise_gain_and_preserves_dominant_red():
    water = np.random.default_rng(0).normal((20, 90, 130), 1.5, (60, 80, 3)).astype(np.uint8)
    assert enhance(water).std((0, 1)).max() < 7
    red, green, _ = enhance((255 * (build_image() / 255) ** (0.4, 2, 2)).astype(np.uint8)).mean(
        (0, 1)
    )
    assert red > green + 70


@pytest.mark.parametrize("method", get_method_names())
def test_result_is_independent_of_thread_count(method):
    rgb, original_thread_count = build_turbid_image(size=(601, 803)), cv2.getNumThreads()
    try:
        results = [
            (cv2.setNumThreads(thread_count), enhance(rgb, method))[1] for thread_count in (1, 3)
        ]
    finally:
        cv2.setNumThreads(original_thread_count)
    assert np.abs(results[0] - results[1].astype(int)).max() <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", get_method_names())
@pytest.mark.parametrize("size", [(1, 1), (1, 50), (70, 90)])
def test_constant_image_stays_constant_with_similar_brightness(method, size):
    for color in [(0, 0, 0), (255, 255, 255), (128, 128, 128), (30, 130, 90)]:
        result = enhance(np.full((*size, 3), color, np.uint8), method)
        assert np.ptp(result, axis=(0, 1)).max() <= 1
        # In a tile of a few pixels, CLAHE's curve is a step function, as it is in OpenCV.
        if size == (70, 90) or not {"clahe", "fusion"} & {
            step.func.__name__ for step in parse_enhancer(method)
        }:
            assert min(color) - 50 < result.mean() < max(color) + 50


@pytest.mark.filterwarnings("error")
@given(images, st.sampled_from(get_method_names()))
def test_enhance_returns_new_array_of_input_shape(rgb, method):
    original = rgb.copy()
    result = enhance(rgb[:, ::-1], method)
    assert (result.shape, result.dtype) == (rgb.shape, np.uint8)
    assert np.array_equal(rgb, original)
    assert not np.shares_memory(result, rgb)


def test_unknown_method_and_invalid_dtype_raise_user_error():
    with pytest.raises(UserError, match=r"'wax'.*wac"):
        enhance(build_image(), "wax")
    with pytest.raises(UserError, match="float64"):
        enhance(build_image() / 255, "wac")


@pytest.mark.parametrize(
    ("method", "expected_message"),
    [
        ("clahe(tile=3)", "no parameter 'tile'. Its parameters: clip_limit, tiles"),
        ("wac(tiles=0)", "from 1 to 64"),
        ("clahe(tiles=2.5)", "must be an integer"),
        ("uie(gamma='a')", "must be a number"),
        ("clahe(3)", "not an enhancer"),
        ("clahe(tiles=print('run'))", "not an enhancer"),
        ("clahe+", "not an enhancer"),
    ],
)
def test_invalid_parameters_and_syntax_raise_user_error(method, expected_message):
    with pytest.raises(UserError, match=expected_message):
        enhance(build_image(), method)


def test_parameters_are_passed_to_built_in_and_registered_steps(monkeypatch):
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))

    @register_method
    def darken(rgb, divisor=2):
        return rgb // divisor

    expected = enhance(enhance(build_image(), "lab_median+dehaze"), "clahe", tiles=2) // 3
    assert np.array_equal(enhance(build_image(), "LAC(tiles=2) + darken(divisor=3)"), expected)
    assert np.array_equal(enhance(build_image(), "lac+darken", tiles=2, divisor=3), expected)
    with pytest.raises(UserError, match="darken must return a uint8 array"):
        enhance(build_image(), "darken(divisor=0.5)")


def test_enhance_runs_without_torch():
    code = (
        "import sys, numpy; sys.modules['torch'] = sys.modules['detectron2'] = None;"
        "from uw_d2.enhance import enhance;"
        "print(enhance(numpy.zeros((9, 8, 3), 'uint8'), 'wac').shape)"
    )
    assert run_python("-c", code).stdout == "(9, 8, 3)\n"
