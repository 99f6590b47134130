"""The verified individuals of a deployment, from the decisions about its tracks and its frames."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from uw_d2.survey.verification.frames import VerifiedMaxN
from uw_d2.survey.verification.verifier import Verification


class VerifiedIndividuals(NamedTuple):
    """The numbers of verified animals, of checked tracks and of unchecked tracks, by class."""

    counts: Counter[str]
    checked_tracks: Counter[str]
    unchecked_tracks: Counter[str]


def count_verified_individuals(
    verification: Verification, max_n: Mapping[str, VerifiedMaxN]
) -> VerifiedIndividuals:
    """Count the individuals of ``verification``, whose checked frames are those of ``max_n``.

    The animals of one frame are distinct, so a count is never below the verified MaxN.
    """
    if verification.table.sample_rate:
        individuals = VerifiedIndividuals(
            verification.count_individuals(),
            verification.count_tracks("accepted", "rejected"),
            verification.count_tracks("unchecked"),
        )
    else:
        individuals = _count_in_image_set(verification, max_n)
    max_counts = Counter({label: item.count or 0 for label, item in max_n.items()})
    return individuals._replace(counts=individuals.counts | max_counts)


def _count_in_image_set(
    verification: Verification, max_n: Mapping[str, VerifiedMaxN]
) -> VerifiedIndividuals:
    """Sum over the images. A track is one detection, so an image's edits also decide its tracks."""
    table, tracks = verification.table, verification.tracks
    checked_tracks, unchecked_tracks = Counter[str](), Counter[str]()
    positions_by_animal = defaultdict[tuple[str, int], set[float]](set)
    for track_id, track in tracks.items():
        if anchor := verification.track_verifier.retained_anchors.get(track_id):
            position, status = table.get_position(anchor.footage, 0), track.status
            label = track.label
        else:
            index = table.tracks[track_id][0]
            position = float(table.positions[table.index.frame_indices[index]])
            status, verified_label = verification.detection_verdicts[index]
            label = verified_label or track.label
        if status == "accepted":
            positions_by_animal[label, track.animal_id].add(position)
        is_counted = label in max_n and position in max_n[label].checked_counts
        (checked_tracks if is_counted or status != "unchecked" else unchecked_tracks)[label] += 1

    counts, image_counts = Counter[str](), Counter[tuple[str, float]]()
    for (label, _), positions in positions_by_animal.items():
        counts[label] -= len(positions) - 1  # Merged tracks are one animal in several images.
        image_counts.update((label, position) for position in positions)
    for frame in verification.edited_frames:
        for animal, offset in zip(frame.animals, frame.detection_indices, strict=True):
            if offset is None and animal.score is None and not animal.is_removed:
                image_counts[animal.label, frame.position] += 1
    for label, item in max_n.items():
        for position, count in item.checked_counts.items():
            image_counts[label, position] = count
    for (label, _), count in image_counts.items():
        counts[label] += count
    return VerifiedIndividuals(counts, checked_tracks, unchecked_tracks)
