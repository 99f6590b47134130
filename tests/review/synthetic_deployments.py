"""Deployments whose detections are given, without a model, a frame store or footage."""

import json
import secrets

import numpy as np

from uw_d2.survey.deployment import Deployment
from uw_d2.survey.detection_index import INDEX_FILE, DetectionIndex
from uw_d2.survey.settings import Settings

CLASSES = ["fish", "shark"]


def build_swimmer(row, start=0, end=10, label="fish", x_offset=0):
    """Return a track: a 40-pixel box in `row` that moves at 30 pixels per second."""

    def get_box(time):
        left = 30 * time + x_offset
        return [left, 100 * row, left + 40, 100 * row + 40] if start <= time < end else None

    return label, get_box


def build_deployment(directory, tracks, rate=5, file_hashes=("video",), **settings):
    """Sample `tracks` for 10 seconds. With `rate=None`, frame n is the image `file_hashes[n]`."""
    times = np.arange(0, 10, 1 / rate) if rate else np.arange(len(file_hashes), dtype=float)
    rows = np.reshape(
        [
            [frame_index, track_id, CLASSES.index(label), *get_box(time)]
            for frame_index, time in enumerate(times)
            for track_id, (label, get_box) in enumerate(tracks, 1)
            if get_box(time)
        ],
        (-1, 7),
    )
    frame_indices, track_ids, class_indices = rows[:, :3].astype(int).T
    individuals = [
        [track_id, CLASSES.index(tracks[track_id - 1][0]), 0.9, 1, 0, 0, 0, 0, 0]
        for track_id in np.unique(track_ids)
    ]
    name = secrets.token_hex(4)
    deployment = Deployment(
        directory, name, name, name, (), file_hashes, name, Settings(**settings)
    )
    DetectionIndex(
        instance_classes=np.array(CLASSES),
        frame_numbers=np.arange(len(times)),
        times=times if rate else times * np.nan,
        cover=np.zeros((len(times), 0)),
        offsets=np.searchsorted(frame_indices, np.arange(len(times) + 1)),
        class_indices=class_indices,
        scores=np.full(len(rows), 0.9),
        boxes=rows[:, 3:].astype(float).round(1),
        individual_ids=track_ids,
        individual_rows=np.reshape(individuals, (-1, 9)).astype(float),
    ).save(deployment.directory / INDEX_FILE)
    (deployment.directory / "result.json").write_text(json.dumps({"rate": rate, "journal": name}))
    return deployment
