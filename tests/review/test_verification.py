from dataclasses import replace

import numpy as np
import pytest

from tests.review.synthetic_deployments import build_deployment, build_swimmer
from uw_d2.survey.verification.decisions import Animal, Decision, FrameVerdict
from uw_d2.survey.verification.verifier import verify_deployment


def decide_tracks(deployment, decisions, track_ids, status, label="fish"):
    verifier = verify_deployment(deployment, decisions).track_verifier
    decisions.append(Decision(animals=[verifier.build_verdict(track_ids, status, label)]))


def check_frame(deployment, decisions, position, label, removed_indices=(), added_animals=()):
    verification = verify_deployment(deployment, decisions)
    animals = [
        replace(animal, is_removed=True) if index in removed_indices else animal
        for index, animal in enumerate(verification.get_frame(position).animals)
    ]
    anchor = verification.table.get_frame_anchor(position)
    decisions.append(Decision(frame=FrameVerdict(*anchor, [*animals, *added_animals], [label])))


def get_verdicts(deployment, decisions):
    tracks = verify_deployment(deployment, decisions).tracks
    return [(track.status, track.label) for track in tracks.values()]


@pytest.mark.parametrize(("old_rate", "new_rate"), [(5, 5), (5, 1), (1, 5), (2, 3), (7, 2)])
def test_track_decisions_follow_animals_to_another_rate_and_model(tmp_path, old_rate, new_rate):
    rng, decisions = np.random.default_rng(0), []
    spans = [(start, start + rng.uniform(2, 4)) for start in rng.uniform(0, 6, 12)]
    tracks = [build_swimmer(row, *span) for row, span in enumerate(spans)]
    old = build_deployment(tmp_path, tracks, old_rate)
    verdicts = [("accepted", "fish"), ("rejected", "fish"), ("accepted", "snapper")] * 3
    for track_id, verdict in enumerate(verdicts, 1):
        decide_tracks(old, decisions, [track_id], *verdict)
    expected = verdicts + [("unchecked", "fish")] * 3
    assert get_verdicts(old, decisions) == expected

    # The new model has other IDs, shifted boxes, and tracks that start later.
    rows = rng.permutation(12)
    tracks = [build_swimmer(row, spans[row][0] + 0.4, spans[row][1], x_offset=6) for row in rows]
    new = build_deployment(tmp_path, tracks, new_rate)
    assert get_verdicts(new, decisions) == [expected[row] for row in rows]
    other_video = build_deployment(tmp_path, tracks, new_rate, ["other"])
    assert set(get_verdicts(other_video, decisions)) == {("unchecked", "fish")}


def test_merged_and_fragmented_tracks_count_once(tmp_path):
    tracks, decisions = [build_swimmer(0, 0, 3), build_swimmer(1, 6, 10), build_swimmer(2)], []
    old = build_deployment(tmp_path, tracks)
    decide_tracks(old, decisions, [1, 2], "accepted", "snapper")
    decide_tracks(old, decisions, [3], "accepted")
    fragments = [build_swimmer(2, 0, 4), build_swimmer(2, 5, 10)]
    for deployment in (old, build_deployment(tmp_path, fragments + tracks[:2], 2)):
        assert verify_deployment(deployment, decisions).count_individuals() == {
            "snapper": 1,
            "fish": 1,
        }


def test_track_that_joins_different_verdicts_needs_a_new_decision(tmp_path):
    old = build_deployment(tmp_path, [build_swimmer(0, 0, 5), build_swimmer(0, 5, 10)])
    decide_tracks(old, decisions := [], [1], "accepted")
    decide_tracks(old, decisions, [2], "rejected")
    new = build_deployment(tmp_path, [build_swimmer(0)])
    assert get_verdicts(new, decisions) == [("unchecked", "fish")]
    decide_tracks(new, decisions, [1], "accepted", "snapper")
    assert get_verdicts(new, decisions) == [("accepted", "snapper")]


def test_accepted_animal_outlives_a_model_that_misses_it(tmp_path):
    tracks, decisions = [build_swimmer(0, 0, 4), build_swimmer(1)], []
    for rate in (5, 2):  # Accepted again in a second run, it is still one animal.
        decide_tracks(build_deployment(tmp_path, tracks, rate), decisions, [1], "accepted")
    new = build_deployment(tmp_path, tracks[1:])
    assert verify_deployment(new, decisions).count_individuals() == {"fish": 1}
    later_interval = build_deployment(tmp_path, tracks[1:], start=5)
    assert not verify_deployment(later_interval, decisions).count_individuals()
    decide_tracks(new, decisions, [-1], "rejected")
    assert not verify_deployment(new, decisions).count_individuals()


def test_image_decisions_survive_added_images_and_skip_copies(tmp_path):
    def build_images(file_hashes):
        tracks = [
            ("fish", lambda time, number=number: [0, 0, 40, 40] if time == number else None)
            for number in range(len(file_hashes))
        ]
        return build_deployment(tmp_path, tracks, None, file_hashes)

    old = build_images(["a", "b"])
    decide_tracks(old, decisions := [], [2], "rejected")
    check_frame(old, decisions, 0, "fish")
    new = build_images(["new", "b", "b", "a"])
    statuses = [status for status, _ in get_verdicts(new, decisions)]
    assert statuses == ["unchecked", "rejected", "unchecked", "unchecked"]
    assert verify_deployment(new, decisions).max_n["fish"].position == 3


def test_max_n_is_final_when_no_unchecked_frame_can_exceed_it(tmp_path):
    sharks = [build_swimmer(row, label="shark") for row in range(3)]
    false_sharks = [
        build_swimmer(row, 1.1, 1.5 if row == 3 else 1.3, "shark") for row in range(3, 9)
    ]
    deployment, decisions = build_deployment(tmp_path, sharks + false_sharks), []
    max_n = verify_deployment(deployment, decisions).max_n["shark"]
    assert (max_n.count, max_n.pending[:3]) == (None, [(1.2, 9), (1.4, 4), (0, 3)])

    check_frame(deployment, decisions, 1.2, "shark", range(3, 9))
    verification = verify_deployment(deployment, decisions)
    assert (verification.max_n["shark"].count, verification.max_n["shark"].pending) == (
        3,
        [(1.4, 4)],
    )
    assert verification.detection_verdicts.count(("rejected", None)) == 6
    assert verification.max_n["fish"].count is None
    decide_tracks(deployment, decisions, [4], "rejected")

    # At 1 frame per second, the checked frame is not sampled, and this model finds one shark.
    for current, number in ((deployment, 6), (build_deployment(tmp_path, sharks[:1], 1), None)):
        max_n = verify_deployment(current, decisions).max_n["shark"]
        assert (max_n.count, max_n.is_final, len(max_n.checked_counts)) == (3, True, 1)
        assert max_n.position == 1.2
        assert verify_deployment(current, decisions).get_frame(1.2).number == number


def test_max_n_is_not_final_below_the_accepted_animals_that_a_new_model_misses(tmp_path):
    tracks = [build_swimmer(0), build_swimmer(1, 4, 5), build_swimmer(2, 4, 6)]
    old, decisions = build_deployment(tmp_path, tracks), []
    for track_id in (1, 2, 3):
        decide_tracks(old, decisions, [track_id], "accepted")
    check_frame(old, decisions, 0, "fish")
    max_n = verify_deployment(build_deployment(tmp_path, tracks[:1], 1), decisions).max_n["fish"]
    assert (max_n.count, max_n.pending) == (1, [(4, 3), (5, 2)])


def test_new_model_cannot_change_a_checked_count(tmp_path):
    old, decisions = build_deployment(tmp_path, [build_swimmer(0), build_swimmer(1)]), []
    check_frame(old, decisions, 2, "fish", [1], [Animal("fish", [5, 700, 5, 700])] * 2)
    tracks = [build_swimmer(row, x_offset=4) for row in range(6)] + [
        build_swimmer(8, label="shark")
    ]
    frame = verify_deployment(build_deployment(tmp_path, tracks), decisions).get_frame(2)
    assert (frame.count_animals("fish"), frame.count_animals("shark")) == (3, 1)
    assert not frame.is_checked("shark")


def test_frame_must_be_checked_again_if_another_part_of_it_is_surveyed(tmp_path):
    tracks = [build_swimmer(0), build_swimmer(1)]
    check_frame(build_deployment(tmp_path, tracks), decisions := [], 2, "fish", [1])
    new = build_deployment(tmp_path, tracks, ignore=[(0, 0.9, 1, 1)])
    frame = verify_deployment(new, decisions).get_frame(2)
    assert (frame.is_checked("fish"), frame.counts) == (False, {"fish": 1})


def test_later_track_decisions_apply_to_a_checked_frame(tmp_path):
    deployment = build_deployment(tmp_path, [build_swimmer(row) for row in range(4)])
    check_frame(deployment, decisions := [], 2, "fish", [0])
    decide_tracks(deployment, decisions, [1], "accepted", "snapper")  # It stays removed.
    decide_tracks(deployment, decisions, [2], "accepted", "snapper")
    decide_tracks(deployment, decisions, [3], "rejected")
    frame = verify_deployment(deployment, decisions).get_frame(2)
    assert (frame.count_animals("fish"), frame.count_animals("snapper")) == (1, 1)


def test_merged_duplicates_count_once_in_a_frame(tmp_path):
    deployment = build_deployment(tmp_path, [build_swimmer(0), build_swimmer(0, x_offset=25)])
    decide_tracks(deployment, decisions := [], [1, 2], "accepted")
    assert verify_deployment(deployment, decisions).max_n["fish"].pending[0] == (0, 1)
    decide_tracks(deployment, decisions, [1, 2], "rejected")
    assert verify_deployment(deployment, decisions).max_n["fish"].count == 0


def test_deployment_without_detections_has_nothing_verified(tmp_path):
    verification = verify_deployment(build_deployment(tmp_path, []), [])
    assert [max_n.count for max_n in verification.max_n.values()] == [None, None]
