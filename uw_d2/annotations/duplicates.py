"""Near-duplicate detection, by the correlation of high-pass filtered thumbnails."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.annotations.diagnostics import check_samples
from uw_d2.errors import UserError
from uw_d2.media.image_io import read_image
from uw_d2.structures.dataset import Sample
from uw_d2.structures.types import ImageArray

_THUMBNAIL_SIZE = 20
_SIMILARITY_THRESHOLD = 0.9
_BATCH_SIZE = 512
_ORIENTATION_TEMPLATE = np.sin(np.arange((_THUMBNAIL_SIZE - 2) ** 2) ** 2)


def group_duplicates(samples: Sequence[Sample], ignore_orientation: bool = False) -> list[int]:
    """Return, for each of ``samples``, the smallest index in its group of near-duplicates.

    Resized, recolored and recompressed copies are duplicates. Grouping is transitive: a slow pan
    is one group, although its first and last frames do not overlap. With ``ignore_orientation``,
    images are compared after flipping and rotating each by a multiple of 90 degrees.
    """
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    descriptors, groups = _compute_descriptors(samples), DisjointSet(range(len(samples)))
    if ignore_orientation:
        descriptors = np.array(list(map(_normalize_orientation, descriptors)))
    # A member of each sample's group. Merging these, and not every similar pair, avoids a
    # quadratic number of Python calls on the frames of a fixed camera.
    representatives = np.arange(len(samples))
    for start in range(0, len(descriptors), _BATCH_SIZE):
        end = start + _BATCH_SIZE
        is_similar = descriptors[start:end] @ descriptors[:end].T > _SIMILARITY_THRESHOLD
        for row in is_similar[is_similar.sum(1) > 1]:
            members = representatives[: len(row)][row]
            first = int(members.min())
            if first < members.max():
                for member in np.unique(members).tolist():
                    groups.merge(first, member)
                representatives[: len(row)][row] = first
    first_by_root: dict[int, int] = {}
    return [first_by_root.setdefault(groups[index], index) for index in range(len(samples))]


def find_closest_duplicates(
    samples: Sequence[Sample], references: Sequence[Sample]
) -> Iterator[tuple[Sample, Sample]]:
    """Yield each of ``samples`` that has a duplicate in ``references``, with the closest one."""
    if not samples or not references:
        return
    descriptors = _compute_descriptors(samples)
    reference_descriptors = _compute_descriptors(references)
    for start in range(0, len(descriptors), _BATCH_SIZE):
        similarities = descriptors[start : start + _BATCH_SIZE] @ reference_descriptors.T
        for row in np.flatnonzero(similarities.max(1) > _SIMILARITY_THRESHOLD):
            yield samples[start + row], references[similarities[row].argmax()]


def contains_duplicate(images: Iterable[ImageArray], references: Sequence[Sample]) -> bool:
    """Return whether any of the RGB ``images`` is a near-duplicate of one of ``references``."""
    descriptors = _compute_descriptors(references)
    return any(
        (descriptors @ _compute_descriptor(image)).max() > _SIMILARITY_THRESHOLD for image in images
    )


def compute_image_descriptor(sample: Sample) -> NDArray[np.float32]:
    """Return a ``(324,)`` descriptor of the image of ``sample``. Dot products give similarity.

    Decodes the entire image, and memoizes the result by the file's size and modification time.
    Raises ``UserError`` if the image cannot be read.
    """
    try:
        status = sample.image.stat()
    except OSError as error:
        raise UserError(f"{sample.image}: cannot be read ({error.strerror}).") from None
    return _compute_file_descriptor(sample.image, (status.st_size, status.st_mtime_ns))


def _normalize_orientation(descriptor: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the one of eight orientations that correlates best with a fixed template."""
    detail = descriptor.reshape(_THUMBNAIL_SIZE - 2, -1)
    candidates = np.array([np.rot90(x, n).ravel() for x in (detail, detail.T) for n in range(4)])
    return np.asarray(candidates[(candidates @ _ORIENTATION_TEMPLATE).argmax()])


def _compute_descriptors(samples: Sequence[Sample]) -> NDArray[np.float32]:
    check_samples(samples, compute_image_descriptor, "Comparing images")
    return np.array([compute_image_descriptor(sample) for sample in samples])


@lru_cache(maxsize=500_000)
def _compute_file_descriptor(path: Path, version: tuple[int, int]) -> NDArray[np.float32]:
    return _compute_descriptor(read_image(path, 8 * _THUMBNAIL_SIZE))


def _compute_descriptor(rgb: ImageArray) -> NDArray[np.float32]:
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    thumbnail = cv2.resize(
        gray.astype(np.float32), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA
    )
    # Removes the low-frequency illumination gradient, which all turbid images have in common.
    detail = cv2.Laplacian(thumbnail, cv2.CV_32F)[1:-1, 1:-1].ravel()
    # Saturates strong edges, or burned-in text and letterboxing would make all frames similar.
    detail = np.tanh(detail / 8)
    return np.asarray(detail / max(float(np.linalg.norm(detail)), 1.0), np.float32)
