"""Reference implementations of the enhancers, in vectorized NumPy, OpenCV and PyTorch.

They transcribe the formulas directly, as baselines for the benchmarks and oracles for the tests.
Each takes a uint8 ``(H, W, 3)`` RGB image, and has the name of the enhancer that it implements.
"""

import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from uw_d2.enhance.aod import load_weights

type Array = Any

_RGB_TO_XYZ = np.array(
    [(0.412453, 0.357580, 0.180423), (0.212671, 0.715160, 0.072169), (0.019334, 0.119193, 0.950227)]
) / [[0.95047], [1], [1.08883]]


def gray_world(rgb: Array) -> Array:
    means = np.array(cv2.mean(rgb)[:3], np.float32)
    return _round_to_uint8(rgb * (means.mean() / means))


def white_balance(rgb: Array) -> Array:
    means = np.array(cv2.mean(rgb)[:3], np.float32)
    return _round_to_uint8(rgb + (means[2] - means))


def lab_median(rgb: Array) -> Array:
    lab: Array = cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab)
    shift = np.array([0, 128 - np.median(lab[..., 1]), 128 - np.median(lab[..., 2])], np.float32)
    return cv2.cvtColor(_round_to_uint8(lab + shift), cv2.COLOR_Lab2RGB)


def run_aod_net(rgb: Array) -> Array:
    """Run the published, zero-padded network on replicate-padded ``rgb``; return float levels."""
    import torch
    from torch.nn import functional as F

    tensors = [torch.from_numpy(array) for array in load_weights()]
    image = F.pad(torch.from_numpy(rgb).permute(2, 0, 1)[None] / 255, [7] * 4, "replicate")

    def apply_layer(layer_number: int, *inputs: torch.Tensor) -> torch.Tensor:
        kernel, bias = tensors[2 * layer_number - 2 : 2 * layer_number]
        return F.conv2d(torch.cat(inputs, 1), kernel, bias, padding=kernel.shape[-1] // 2).relu()

    x1 = apply_layer(1, image)
    x2 = apply_layer(2, x1)
    x3 = apply_layer(3, x1, x2)
    x4 = apply_layer(4, x2, x3)
    k = apply_layer(5, x1, x2, x3, x4)
    return 255 * (k * image - k + 1).clamp(0, 1)[0, :, 7:-7, 7:-7].permute(1, 2, 0).numpy()


def clahe(rgb: Array, clip_limit: float = 2, tiles: int = 8) -> Array:
    return cv2.merge(list(map(cv2.createCLAHE(clip_limit, (tiles, tiles)).apply, cv2.split(rgb))))


def wac(rgb: Array) -> Array:
    """Omits the exposure matching after AOD-Net, which can only favor the reference's timing."""
    return clahe(_round_to_uint8(run_aod_net(white_balance(rgb))))


def lac(rgb: Array) -> Array:
    return clahe(_round_to_uint8(run_aod_net(lab_median(rgb))))


def icm(rgb: Array) -> Array:
    return _stretch_saturation_and_value(_stretch_channels(rgb))


def ucm(rgb: Array) -> Array:
    planes, means, tail_count = [], cv2.mean(rgb), max(rgb.size // 3 // 500, 1)
    for index, channel in enumerate(cv2.split(rgb)):
        scaled = (channel * np.float32(means[2] / means[index])).clip(0, 255)
        low, high = np.floor(np.sort(scaled, axis=None)[[tail_count, -tail_count]])
        target_low, target_high = [(low, 255), (0, 255), (0, high)][index]
        planes.append(
            target_low
            + np.floor((scaled.clip(low, high) - low) * (target_high - target_low) / (high - low))
        )
    return _stretch_saturation_and_value(planes)


def rghs(rgb: Array) -> Array:
    lightness, *chroma = _convert_rgb_to_lab(np.dstack(_stretch_channels(rgb)[::-1]) / 255)
    tail_count = max(lightness.size // 100, 1)
    low, high = np.floor(np.sort(lightness, axis=None)[[tail_count, -tail_count]])
    lightness = np.floor((lightness.clip(low, high) - low) * 100 / (high - low))
    a, b = (plane * np.float32(1.3) ** (1 - abs(plane) / 128) for plane in chroma)
    return _round_to_uint8(255 * _convert_lab_to_rgb(lightness, a, b)[..., ::-1])


def msrcr(rgb: Array) -> Array:
    image = rgb.astype(np.float32) + 1
    surrounds = [np.log10(blurred) for blurred in _compute_gaussian_blurs(image, (15, 80, 250))]
    restoration = np.log10(125 * image) - np.log10(image.sum(2, keepdims=True))
    planes = []
    for plane in cv2.split((np.log10(image) - sum(surrounds) / 3) * restoration):
        levels = (255 * _normalize_min_max(plane)).astype(np.uint8)
        ranks = [math.ceil(quantile * plane.size) - 1 for quantile in (0.01, 0.99)]
        planes.append(levels.clip(*np.sort(levels, axis=None, kind="stable")[ranks]))
    return np.dstack(planes)


def uie(rgb: Array) -> Array:
    red, green, blue = cv2.split(rgb.astype(np.float32) / 255)
    red = (red + (green.mean() - red.mean()) * (1 - red) * green).clip(0, 1)
    means = np.array([red.mean(), green.mean(), blue.mean()])
    balanced = (cv2.merge([red, green, blue]) * (means.mean() / means)).clip(0, 1)

    lightness, a, b = cv2.split(cv2.cvtColor(balanced, cv2.COLOR_RGB2Lab))
    gamma_corrected = cv2.cvtColor(
        cv2.merge([100 * (lightness / 100) ** 0.8, a, b]), cv2.COLOR_Lab2RGB
    )
    equalized = cv2.bilateralFilter(clahe(_round_to_uint8(255 * balanced)), 5, 25, 5) / np.float32(
        255
    )

    value = np.maximum.reduce(cv2.split(balanced))
    box_size = (2 * round(min(value.shape) / 8) + 1,) * 2
    mean: Array = cv2.blur(value, box_size)
    variance = cv2.blur(value * value, box_size) - mean * mean
    slope = variance / (variance + 0.1)
    illumination = cv2.blur(slope, box_size) * value + cv2.blur((1 - slope) * mean, box_size)
    log_reflectance = np.log(value + 1 / 255) - np.log(illumination + 1 / 255)
    low, high = np.percentile(log_reflectance, [1, 99]).tolist()
    gain = ((log_reflectance - low) / (high - low)).clip(0, 1) / np.maximum(value, 1e-6)
    return _round_to_uint8(
        255 * (0.4 * gamma_corrected + 0.3 * equalized + 0.3 * balanced * gain[..., None])
    )


REFERENCE_ENHANCERS: dict[str, Callable[[Array], Array]] = {
    function.__name__: function
    for function in (
        wac,
        lac,
        uie,
        msrcr,
        icm,
        rghs,
        ucm,
        gray_world,
        white_balance,
        lab_median,
        clahe,
    )
}


def _round_to_uint8(image: Array) -> Array:
    return image.clip(0, 255).round().astype(np.uint8)


def _normalize_min_max(plane: Array) -> Array:
    return (plane - plane.min()) / np.ptp(plane)


def _stretch_channels(rgb: Array) -> list[Array]:
    planes = cv2.split(rgb.astype(np.float32))
    return [np.floor((plane - plane.min()) * 255 / np.ptp(plane)) for plane in planes]


def _stretch_saturation_and_value(planes: list[Array]) -> Array:
    value = np.maximum.reduce(planes)
    chroma = value - np.minimum.reduce(planes)
    new_saturation, new_value = (
        _normalize_min_max(chroma / np.maximum(value, 1)),
        255 * _normalize_min_max(value),
    )
    stretched = [
        new_value * (1 - new_saturation * (value - plane) / np.maximum(chroma, 1))
        for plane in planes
    ]
    return np.dstack(stretched).astype(np.uint8)


def _convert_rgb_to_lab(rgb: Array) -> Array:
    """Use the exact formula: OpenCV interpolates, which changes RGHS by up to two levels."""
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    xyz: Array = cv2.transform(linear, _RGB_TO_XYZ)
    x, y, z = cv2.split(np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116))
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def _convert_lab_to_rgb(lightness: Array, a: Array, b: Array) -> Array:
    y = (lightness + 16) / 116
    f: Array = cv2.merge([y + a / 500, y, np.maximum(y - b / 200, 0)])
    xyz = np.where(f > 0.2068966, f * f * f, (f - 16 / 116) / 7.787)
    linear: Array = cv2.transform(xyz, np.linalg.inv(_RGB_TO_XYZ)).clip(0, 1)
    return np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def _compute_gaussian_blurs(image: Array, sigmas: tuple[float, ...]) -> list[Array]:
    """Blur in the DCT domain, since spatial kernels of these ``sigmas`` would take seconds."""
    spectra = [cv2.dct(plane) for plane in cv2.split(image)]
    frequencies_y, frequencies_x = (
        np.pi * np.arange(length, dtype=np.float32) / length for length in image.shape[:2]
    )
    filters = (
        np.exp(-(sigma**2) * (frequencies_y[:, None] ** 2 + frequencies_x**2) / 2)
        for sigma in sigmas
    )
    return [
        cv2.merge([cv2.idct(spectrum * response) for spectrum in spectra]) for response in filters
    ]
