import numpy as np

from uw_d2.annotations import duplicates


def test_groups_are_transitive_and_named_by_smallest_index(monkeypatch):
    # Unit vectors are similar within 25 degrees, so the last one connects those at 0 and 40.
    angles = np.radians([120, 40, 0, 200, 125, 20])
    descriptors = np.column_stack((np.cos(angles), np.sin(angles)))
    monkeypatch.setattr(duplicates, "_compute_descriptors", lambda samples: descriptors)
    monkeypatch.setattr(duplicates, "_BATCH_SIZE", 4)
    assert duplicates.group_duplicates([None] * len(angles)) == [0, 1, 1, 3, 0, 1]
