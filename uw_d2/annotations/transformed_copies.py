"""Finding flipped, rotated and cropped copies of images, as offline augmentation writes them.

An approximate nearest-neighbor search over SIFT features proposes a few pairs per image, so the
cost is O(N log N). A pair is accepted if its thumbnails agree after an affine alignment.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2 import __version__
from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.media.image_io import read_image
from uw_d2.structures.dataset import Sample
from uw_d2.utils.file_io import get_cache_directory, hash_bytes, hash_file, write_bytes

_DETECTION_SIZE, _THUMBNAIL_SIZE = 112, 56
"""The geometric mean of height and width, in pixels."""
_FEATURE_COUNT = 64
_INDEX_DIMENSIONS, _NEIGHBOR_COUNT = 24, 4
_MIN_VOTES, _MAX_CANDIDATES, _MIN_INLIERS = 3, 6, 5
_MIN_OVERLAP, _MIN_CORRELATION = 0.4, 0.8
_MAX_PADDING_VALUE = 3
_MIRRORED_BINS = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
"""Permutes a SIFT descriptor into that of the same keypoint in the mirrored image."""


@dataclass(frozen=True, slots=True)
class _Features:
    thumbnail: NDArray[np.uint8]
    """Grayscale, and 0 where the image has black padding."""
    points: NDArray[np.float32]
    """``(K, 2)`` XY keypoints, in pixels of ``thumbnail``."""
    descriptors: NDArray[np.uint8]
    """``(K, 128)``."""


def group_transformed_copies(samples: Sequence[Sample]) -> list[int]:
    """Return, for each of ``samples``, the smallest index in its group of transformed copies.

    Grouping is transitive, and overlapping frames of a static scene count as crops of each other.
    The result is cached by the content of the images.
    """
    key = repr((__version__, [hash_file(sample.image) for sample in samples]))
    cache_path = get_cache_directory() / "copies" / f"{hash_bytes(key.encode())}.json"
    if not cache_path.exists():
        write_bytes(cache_path, json.dumps(_compute_groups(samples)).encode())
    return list(json.loads(cache_path.read_bytes()))


def _compute_groups(samples: Sequence[Sample]) -> list[int]:
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    diagnostics, groups = Diagnostics(), DisjointSet(range(len(samples)))
    extracted = diagnostics.map_samples(samples, _extract_features, "Finding augmented copies")
    diagnostics.raise_errors()
    features = [entry for entry in extracted if entry]
    for first, second in _propose_pairs(features):
        if not groups.connected(first, second) and _is_copy(features[first], features[second]):
            groups.merge(first, second)
    first_by_root: dict[int, int] = {}
    return [first_by_root.setdefault(groups[index], index) for index in range(len(samples))]


def _extract_features(sample: Sample) -> _Features:
    gray = cv2.cvtColor(read_image(sample.image, _DETECTION_SIZE), cv2.COLOR_RGB2GRAY)
    size = np.maximum(np.divide(gray.shape[::-1], gray.size**0.5) * _THUMBNAIL_SIZE, 1)
    width, height = size.round().astype(int).tolist()
    factor = _DETECTION_SIZE // _THUMBNAIL_SIZE
    gray = cv2.resize(gray, (factor * width, factor * height), interpolation=cv2.INTER_AREA)
    is_content = cv2.erode((gray > _MAX_PADDING_VALUE).view(np.uint8), np.ones((3, 3)))
    if is_content.any():  # Turbid images use few gray levels, and so would have no keypoints.
        low, high = np.percentile(gray[is_content > 0], (0.5, 99.5))
        scaled = (gray - low) * min(254 / max(high - low, 1), 6) + 1
        gray = scaled.clip(1, 255).astype(np.uint8)
    # The edges of a rotated image's padding give the strongest keypoints, but match nothing.
    mask = cv2.erode(is_content, np.ones((7, 7)))
    detector = cv2.SIFT.create(
        _FEATURE_COUNT * 3 // 2, contrastThreshold=0.01, enable_precise_upscale=True
    )
    keypoints, descriptors = detector.detectAndCompute(gray, mask)
    # Large keypoints survive resampling best.
    order = np.argsort([-x.response * x.size for x in keypoints], kind="stable")[:_FEATURE_COUNT]
    points = np.array([keypoints[index].pt for index in order], np.float32).reshape(-1, 2)
    thumbnail = cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)
    thumbnail[is_content.reshape(height, factor, width, factor).min((1, 3)) == 0] = 0
    return _Features(
        np.asarray(thumbnail, np.uint8),
        np.asarray((points + 0.5) / factor - 0.5, np.float32),
        descriptors[order].astype(np.uint8) if keypoints else np.zeros((0, 128), np.uint8),
    )


def _normalize_descriptors(descriptors: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return RootSIFT descriptors, which have unit length."""
    values = descriptors.astype(np.float32)
    return np.sqrt(values / np.maximum(values.sum(1, keepdims=True), 1))


def _compute_mirror_invariants(features: _Features) -> NDArray[np.float32]:
    descriptors = _normalize_descriptors(features.descriptors)
    mirrored = descriptors[:, _MIRRORED_BINS]
    return np.hstack([(descriptors + mirrored)[:, :64], abs(descriptors - mirrored)[:, :64]])


def _propose_pairs(features: Sequence[_Features]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of the images that share the most nearest-neighbor descriptors."""
    counts = [len(entry.points) for entry in features]
    if sum(counts) <= _INDEX_DIMENSIONS:
        return
    populated = [entry for entry in features if len(entry.points)]
    subset = np.vstack([*map(_compute_mirror_invariants, populated[:: len(populated) // 500 + 1])])
    basis = np.linalg.eigh(np.cov(subset.T))[1][:, -_INDEX_DIMENSIONS:].astype(np.float32)
    vectors = np.vstack([_compute_mirror_invariants(entry) @ basis for entry in populated])
    cv2.setRNGSeed(0)  # The k-d trees are randomized, but a split must be reproducible.
    index = cv2.flann.Index(vectors, {"algorithm": 1, "trees": 2})
    image_indices = np.repeat(np.arange(len(features)), counts)
    for first, queries in enumerate(np.split(vectors, np.cumsum(counts)[:-1])):
        if len(queries) < _MIN_INLIERS:
            continue
        neighbors, _ = index.knnSearch(queries, _NEIGHBOR_COUNT + 1, params={"checks": 32})
        others = image_indices[np.asarray(neighbors, np.intp)]
        candidates, votes = np.unique(others[others != first], return_counts=True)
        best = np.argsort(-votes, kind="stable")[:_MAX_CANDIDATES]
        for second in candidates[best[votes[best] >= _MIN_VOTES]].tolist():
            yield first, second


def _is_copy(first: _Features, second: _Features) -> bool:
    source, target = (_normalize_descriptors(entry.descriptors) for entry in (first, second))
    for descriptors in (source, source[:, _MIRRORED_BINS]):
        similarities = descriptors @ target.T
        nearest = similarities.argmax(1)
        is_mutual = similarities.argmax(0)[nearest] == np.arange(len(nearest))
        is_match = is_mutual & (similarities.max(1) > 0.9)
        if is_match.sum() < _MIN_INLIERS:
            continue
        points = first.points[is_match], second.points[nearest[is_match]]
        matrix, inliers = cv2.estimateAffine2D(*points, ransacReprojThreshold=1, maxIters=200)
        if matrix is None or inliers.sum() < _MIN_INLIERS:
            continue
        scales = np.linalg.svdvals(matrix[:, :2]) if np.isfinite(matrix).all() else np.zeros(2)
        if scales[0] < 3 and scales[1] > 1 / 3:
            # Warps the more magnified image into the other, which it then covers a part of.
            aligned = (first, second, matrix)
            if scales.prod() > 1:
                aligned = (second, first, cv2.invertAffineTransform(matrix))
            if _correlate_aligned(*aligned) >= _MIN_CORRELATION:
                return True
    return False


def _correlate_aligned(source: _Features, target: _Features, matrix: NDArray[Any]) -> float:
    """Correlate the detail in the overlap, after the ``(2, 3)`` ``matrix`` warps ``source``."""
    size = target.thumbnail.shape[::-1]
    warped, coverage = (
        cv2.warpAffine(image.astype(np.float32), matrix, size)
        for image in (source.thumbnail, source.thumbnail > 0)
    )
    overlap = ((coverage > 0.99) & (target.thumbnail > 0)).astype(np.float32)
    source_area = np.count_nonzero(source.thumbnail) * abs(np.linalg.det(matrix[:, :2]))
    if overlap.sum() <= _MIN_OVERLAP * source_area:
        return 0.0

    def blur_overlap(image: NDArray[Any], sigma: float) -> NDArray[Any]:
        total, weight = (cv2.GaussianBlur(x, (0, 0), sigma) for x in (image * overlap, overlap))
        return np.asarray(total[overlap > 0] / weight[overlap > 0])

    details = []
    for image in (warped, target.thumbnail):
        detail = blur_overlap(image, 0.8) - blur_overlap(image, 2)
        # Saturates strong edges, so that burned-in text or a quadrat's frame does not dominate.
        detail = np.tanh(detail / max(2 * float(np.median(abs(detail))), 0.5))
        details.append(detail / max(float(np.linalg.norm(detail)), 1.0))
    return float(details[0] @ details[1])
