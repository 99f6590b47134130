"""Image quality metrics.

Every metric takes uint8 ``(H, W, 3)`` RGB images, raises ``UserError`` for any other input, and
returns a finite number. No-reference metrics reward saturation and contrast whether or not they
are accurate, so inspect the image too.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.enhance.histograms import compute_histogram
from uw_d2.enhance.parallel import map_row_bands
from uw_d2.errors import UserError
from uw_d2.media.image_io import require_rgb
from uw_d2.media.pixel_decoding import iterate_row_slices
from uw_d2.structures.types import ImageArray

MAX_PSNR = 100.0
"""The PSNR of identical images, in decibels."""
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_BLOCK_SIZE = 10
_STRIP_PIXEL_COUNT = 2**22


def quality(rgb: ImageArray, reference: ImageArray | None = None) -> dict[str, float]:
    """Compute every quality metric of an image.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        reference: Optional uint8 ``(H, W, 3)`` RGB ground truth.

    Returns:
        The values of ``entropy``, ``rms_contrast``, ``local_contrast``, ``average_gradient``,
        ``uciqe_a``, ``uciqe_b`` and ``uiqm`` by name; with a reference, also ``psnr`` and ``ssim``.

    Raises:
        UserError: If an image is not uint8 RGB, or the two differ in size.
    """
    scores = {
        metric.__name__: metric(rgb)
        for metric in (entropy, rms_contrast, local_contrast, average_gradient)
    }
    scores |= {"uciqe_a": uciqe(rgb, "A"), "uciqe_b": uciqe(rgb, "B"), "uiqm": uiqm(rgb)}
    if reference is not None:
        scores |= {"psnr": psnr(rgb, reference), "ssim": ssim(rgb, reference)}
    return scores


def entropy(rgb: ImageArray) -> float:
    """Compute the Shannon entropy of the grayscale histogram.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.

    Returns:
        The entropy in bits, from 0 to 8.
    """
    histogram = compute_histogram(_convert_to_gray(rgb))
    probabilities = histogram[histogram > 0] / histogram.sum()
    return float((probabilities * np.log2(1 / probabilities)).sum())


def rms_contrast(rgb: ImageArray) -> float:
    """Compute the standard deviation of the grayscale image.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.

    Returns:
        The standard deviation in 8-bit levels.
    """
    return float(cv2.meanStdDev(_convert_to_gray(rgb))[1].item())


def local_contrast(rgb: ImageArray) -> float:
    """Compute the RMS difference between adjacent grayscale pixels.

    This matches the values that the paper defining WAC and LAC reports as RMS contrast.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.

    Returns:
        The root of the sum of the mean squared vertical and horizontal differences, in 8-bit
        levels.
    """
    gray = _convert_to_gray(rgb)
    pairs = [(gray[1:], gray[:-1]), (gray[:, 1:], gray[:, :-1])]
    return math.sqrt(sum(cv2.norm(a, b, cv2.NORM_L2SQR) / a.size for a, b in pairs if a.size))


def average_gradient(rgb: ImageArray) -> float:
    """Compute the mean of ``sqrt((dx**2 + dy**2) / 2)`` over R, G and B.

    It decreases as the resolution increases, so compare only images of the same size.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.

    Returns:
        The mean gradient in 8-bit levels per pixel; 0 if ``H`` or ``W`` is 1.
    """
    require_rgb(rgb)
    if min(rgb.shape[:2]) < 2:
        return 0.0
    total = 0.0
    for rows in _iterate_strips(rgb.shape[0] - 1, rgb.shape[1]):
        for plane in cv2.split(rgb[rows.start : rows.stop + 1]):
            origin, neighbors = plane[:-1, :-1], (plane[1:, :-1], plane[:-1, 1:])
            gradient_y, gradient_x = (
                cv2.absdiff(origin, neighbor).astype(np.float32) for neighbor in neighbors
            )
            total += cv2.sumElems(cv2.magnitude(gradient_y, gradient_x))[0]
    return total / rgb[1:, 1:].size / math.sqrt(2)


def uciqe(rgb: ImageArray, variant: Literal["A", "B"] = "A") -> float:
    """Compute the underwater color image quality evaluation metric (Yang and Sowmya, 2015).

    Implementations differ widely, so report the variant with the value.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        variant: ``"A"`` uses Lab divided by 100, and matches the table of the paper that defines
            WAC and LAC. ``"B"`` uses 8-bit Lab without removing the offset of a and b, as does
            the code behind most published values, including U45's.

    Returns:
        A weighted sum of chroma deviation, lightness contrast and saturation. Higher is better.

    Raises:
        UserError: If ``rgb`` is not uint8 RGB, or ``variant`` is unknown.
    """
    require_rgb(rgb)
    if variant not in ("A", "B"):
        raise UserError(f"variant is {variant!r}, but must be 'A' or 'B'.")
    convert_strip = _convert_strip_a if variant == "A" else _convert_strip_b
    strips = list(_iterate_strips(*rgb.shape[:2]))
    lightness = np.empty(rgb.shape[:2], np.float32)
    sums = np.zeros(3)
    for rows in strips:
        lightness[rows], chroma, saturation = convert_strip(rgb[rows])
        sums += (
            chroma.sum(dtype=float),
            np.square(chroma, dtype=float).sum(),
            saturation.sum(dtype=float),
        )
    mean_chroma, mean_squared_chroma, mean_saturation = (sums / lightness.size).tolist()
    if variant == "A":
        chroma_deviation, scale = math.sqrt(max(mean_squared_chroma - mean_chroma**2, 0)) / 100, 100
    else:
        chromas = (convert_strip(rgb[rows])[1] for rows in strips)
        total = sum(abs(1 - (mean_chroma / chroma) ** 2).sum(dtype=float) for chroma in chromas)
        chroma_deviation, scale = math.sqrt(total / lightness.size), 255
    contrast = np.ptp(np.percentile(lightness, [1, 99], overwrite_input=True)) / scale
    return float(0.4680 * chroma_deviation + 0.2745 * contrast + 0.2576 * mean_saturation)


def uiqm(rgb: ImageArray) -> float:
    """Compute the underwater image quality measure (Panetta et al., 2016).

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.

    Returns:
        A weighted sum of colorfulness, and of sharpness and contrast in 10x10 blocks; only the
        colorfulness term if ``H`` or ``W`` is below 10. Higher is better.
    """
    require_rgb(rgb)
    histograms = np.zeros((2, 1021), np.int64)
    for rows in _iterate_strips(*rgb.shape[:2]):
        red, green, blue = (plane.astype(np.int16) for plane in cv2.split(rgb[rows]))
        for index, doubled_values in enumerate((2 * (red - green), red + green - 2 * blue)):
            bins = (doubled_values + 510).astype(np.uint16)
            histograms[index] += compute_histogram(bins, 0, 0, 1021, 1021)
    means, variances = np.transpose(list(map(_compute_trimmed_statistics, histograms)))
    colorfulness = -0.0268 * math.hypot(*means) + 0.1586 * math.sqrt(variances.sum())
    if min(rgb.shape[:2]) < _BLOCK_SIZE:
        return 0.0282 * colorfulness
    row_count, column_count = (length // _BLOCK_SIZE for length in rgb.shape[:2])
    sharpness = contrast = 0.0
    for rows in _iterate_strips(row_count * _BLOCK_SIZE, rgb.shape[1]):
        strip, inner_rows = _pad_strip(rgb, rows, 1)
        for weight, plane in zip(_LUMA_WEIGHTS, cv2.split(strip), strict=True):
            sharpness += weight * _sum_sharpness(plane, inner_rows) / (row_count * column_count)
        minima, maxima = _compute_block_range(rgb[rows])
        ratios = ((maxima - minima) / np.maximum(maxima + minima, 1))[maxima > minima]
        contrast -= (ratios * np.log(ratios)).sum() / (row_count * column_count)
    return float(0.0282 * colorfulness + 0.2953 * sharpness + 3.5753 * contrast)


def psnr(rgb: ImageArray, reference: ImageArray) -> float:
    """Compute the peak signal-to-noise ratio over all three channels.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        reference: uint8 ``(H, W, 3)`` RGB ground truth.

    Returns:
        The PSNR in decibels, at most ``MAX_PSNR`` (100).

    Raises:
        UserError: If an image is not uint8 RGB, or the two differ in size.
    """
    _require_same_size(rgb, reference)
    return min(cv2.PSNR(rgb, reference), MAX_PSNR)


def ssim(rgb: ImageArray, reference: ImageArray) -> float:
    """Compute the structural similarity (Wang et al., 2004) with an 11x11 Gaussian window.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        reference: uint8 ``(H, W, 3)`` RGB ground truth.

    Returns:
        The mean SSIM over R, G and B, from -1 to 1; 1 for identical images.

    Raises:
        UserError: If an image is not uint8 RGB, or the two differ in size.
    """
    _require_same_size(rgb, reference)
    border = 5 if min(rgb.shape[:2]) > 10 else 0
    height, width = (length - 2 * border for length in rgb.shape[:2])
    total = 0.0
    for rows in _iterate_strips(height, width):
        rows = slice(rows.start + border, rows.stop + border)
        (strip, inner_rows), (reference_strip, _) = (
            _pad_strip(image, rows, 5) for image in (rgb, reference)
        )
        for planes in zip(cv2.split(strip), cv2.split(reference_strip), strict=True):
            scores = _compute_ssim_map(*planes)
            total += scores[inner_rows, border : border + width].sum(dtype=float)
    return float(total / (3 * height * width))


def _iterate_strips(height: int, width: int) -> Iterator[slice]:
    """Yield row ranges of whole blocks, which bound the memory of floating-point temporaries."""
    return iterate_row_slices(height, width, _STRIP_PIXEL_COUNT, _BLOCK_SIZE)


def _pad_strip(image: ImageArray, rows: slice, margin: int) -> tuple[ImageArray, slice]:
    """Return ``rows`` of ``image`` with ``margin`` more on each side, and their range in it."""
    top = max(rows.start - margin, 0)
    return image[top : rows.stop + margin], slice(rows.start - top, rows.stop - top)


def _convert_strip_a(rgb: ImageArray) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the lightness, chroma and saturation of UCIQE's variant A."""
    from uw_d2.enhance.kernels.lab import compute_lightness_and_chroma

    lightness, chroma = np.empty((2, *rgb.shape[:2]), np.float32)
    map_row_bands(
        compute_lightness_and_chroma, [np.require(rgb, None, ["C", "W"]), lightness, chroma]
    )
    return (
        lightness,
        chroma,
        np.divide(chroma, lightness, np.zeros_like(chroma), where=lightness > 1e-3),
    )


def _convert_strip_b(rgb: ImageArray) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the lightness, chroma and saturation of UCIQE's variant B."""
    lightness, a, b = (
        plane.astype(np.float32) for plane in cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab))
    )
    chroma = np.hypot(a, b)
    return lightness, chroma, chroma / np.hypot(chroma, lightness)


def _compute_ssim_map(*planes: NDArray[Any]) -> NDArray[Any]:
    # Center on mid-gray, or float32 cancellation would lose small variances.
    x, y = (plane.astype(np.float32) - 128 for plane in planes)
    mean_x, mean_y = _apply_gaussian_window(x), _apply_gaussian_window(y)
    variances = _apply_gaussian_window(x * x + y * y) - mean_x * mean_x - mean_y * mean_y
    scores = (2 * (_apply_gaussian_window(x * y) - mean_x * mean_y) + 7.65**2) / (
        variances + 7.65**2
    )
    mean_x += 128
    mean_y += 128
    return scores * (2 * mean_x * mean_y + 2.55**2) / (mean_x * mean_x + mean_y * mean_y + 2.55**2)


def _convert_to_gray(rgb: ImageArray) -> NDArray[Any]:
    require_rgb(rgb)
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def _compute_trimmed_statistics(histogram: NDArray[Any]) -> tuple[float, float]:
    """Return the 10% trimmed mean and the full variance around it, from bins of -255 to 255."""
    values, total = np.arange(-510, 511) / 2, histogram.sum()
    trimmed_histogram = np.diff(
        histogram.cumsum().clip(math.ceil(total / 10), total - total // 10),
        prepend=math.ceil(total / 10),
    )
    mean = np.average(values, weights=trimmed_histogram if trimmed_histogram.any() else histogram)
    return float(mean), np.average((values - mean) ** 2, weights=histogram)


def _sum_sharpness(plane: NDArray[Any], rows: slice) -> float:
    """Sum the log ratio of the strongest and weakest edge of each block in ``rows``."""
    gradient_x, gradient_y = (
        cv2.Sobel(plane, cv2.CV_32F, x_order, 1 - x_order, borderType=cv2.BORDER_REPLICATE)
        for x_order in (1, 0)
    )
    minima, maxima = _compute_block_range((cv2.magnitude(gradient_x, gradient_y) * plane)[rows])
    return float(2 * np.log(maxima[minima > 0] / minima[minima > 0]).sum())


def _compute_block_range(image: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    row_count, column_count = image.shape[0] // _BLOCK_SIZE, image.shape[1] // _BLOCK_SIZE
    blocks = image[: row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE].reshape(
        row_count, _BLOCK_SIZE, column_count, -1
    )
    return blocks.min(1).min(2).astype(float), blocks.max(1).max(2).astype(float)


def _apply_gaussian_window(plane: NDArray[Any]) -> NDArray[Any]:
    return cv2.GaussianBlur(plane, (11, 11), 1.5)


def _require_same_size(rgb: ImageArray, reference: ImageArray) -> None:
    require_rgb(rgb)
    require_rgb(reference)
    if rgb.shape != reference.shape:
        sizes = (f"{image.shape[1]}x{image.shape[0]}" for image in (rgb, reference))
        raise UserError("The image is {} pixels, but its reference is {}.".format(*sizes))
