"""A deployment's VIAME CSV after the review: ``viame-verified.csv``, beside the model's own."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from uw_d2.annotations.formats.viame import build_viame_row, format_timestamp, open_viame
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.frame_store import FrameStore
from uw_d2.survey.verification.decisions import Animal
from uw_d2.survey.verification.tracks import TrackState
from uw_d2.survey.verification.verifier import Verification

_FILE_NAME = "viame-verified.csv"


def write_verified_viame(deployment: Deployment, verification: Verification) -> None:
    """Write the file if anything in ``deployment`` was checked, and otherwise delete it.

    Rejected detections are left out, merged tracks share an ID, and animals that people added, or
    accepted in an earlier run, are included.
    DIVE attributes give each row's review status, and the model's class and score.
    """
    path = deployment.directory / _FILE_NAME
    if not (verification.edited_frames or verification.count_tracks("accepted", "rejected")):
        path.unlink(missing_ok=True)
        return
    with deployment.open_store() as store, open_viame(path, deployment.sample_rate) as write_rows:
        for row in _iterate_rows(deployment, verification, store):
            write_rows([row])


def _iterate_rows(
    deployment: Deployment, verification: Verification, store: FrameStore
) -> Iterator[list[object]]:
    verdicts = verification.detection_verdicts
    states = zip(deployment.index.individual_ids.tolist(), verdicts, strict=True)
    edited_frames = {frame.number: frame for frame in verification.edited_frames}
    unused_ids = count(len(deployment.index.individuals) + 1)
    retained_by_number = _locate_retained_tracks(verification)
    retained_ids = defaultdict[int, int](lambda: next(unused_ids))
    for observation in store:
        frame_name = observation.image or format_timestamp(observation.time or 0)
        for detection, (track_id, (status, label)) in zip(
            observation.sightings, states, strict=False
        ):
            if status == "rejected":
                continue
            track = verification.tracks.get(track_id)
            # DIVE gives all rows of a track one class, so a renamed detection leaves its track.
            is_in_track = track and track.status != "rejected" and label in (None, track.label)
            if track and is_in_track and track.animal_id > 0:
                viame_id, class_name = track.animal_id, track.label
            else:
                viame_id, class_name = next(unused_ids), label or detection.label
            fields = class_name, 1 if label else detection.score, detection.box, detection.outline
            yield [
                *build_viame_row(viame_id, frame_name, observation.number, *fields),
                f"(atr) review_status {status}",
                f"(atr) model_class {detection.label}",
                f"(atr) model_score {detection.score}",
            ]
        frame, extra_rows = edited_frames.get(observation.number), []
        retained_tracks = retained_by_number[observation.number]
        for animal, index in (
            zip(frame.animals, frame.detection_indices, strict=True) if frame else ()
        ):
            track = retained_tracks.pop(tuple(animal.box), None)
            if index is None and not animal.is_removed:
                is_in_track = track and track.label == animal.label
                extra_rows.append((track if is_in_track else None, animal))
        for box, track in retained_tracks.items():
            if not (frame and frame.is_checked(track.label)):
                extra_rows.append((track, Animal(track.label, box)))
        for track, animal in extra_rows:
            viame_id = retained_ids[track.animal_id] if track else next(unused_ids)
            left, top, right, bottom = animal.box
            fields = animal.label, 1, (left, top, right, bottom), animal.outline
            row = build_viame_row(viame_id, frame_name, observation.number, *fields)
            yield [*row, f"(atr) review_status {'accepted' if track else 'added'}"]


def _locate_retained_tracks(
    verification: Verification,
) -> defaultdict[int, dict[tuple[float, ...], TrackState]]:
    """Return the accepted tracks that only an earlier run had, by frame number and XYXY box."""
    table = verification.table
    tracks_by_number = defaultdict[int, dict[tuple[float, ...], TrackState]](dict)
    for track_id, anchor in verification.track_verifier.retained_anchors.items():
        if (track := verification.tracks[track_id]).status == "accepted":
            for position, *box in table.convert_to_path(anchor).tolist():
                if (index := table.find_frame_index(position)) is not None:
                    tracks_by_number[int(table.index.frame_numbers[index])][tuple(box)] = track
    return tracks_by_number
