"""Reuse of the frames in a format 1 frame store."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2

from uw_d2.errors import UserError
from uw_d2.media.image_io import decode_image, encode_image
from uw_d2.media.video_source import VideoSource
from uw_d2.structures.duplicates import find_distinct_masks
from uw_d2.structures.masks import Mask, build_rectangle_polygon
from uw_d2.survey.frame_store import (
    MAX_N_SLOT_PREFIX,
    FrameStore,
    Observation,
    open_frame_store,
)
from uw_d2.survey.track_aggregation import compute_thumbnail_step

_MAX_PIXEL_ERROR = 2.5
"""The mean absolute difference, in 8-bit levels, between two JPEGs of the same frame."""


def migrate_format_1_store(path: Path, store: FrameStore, video: VideoSource) -> None:
    """Copy the format 1 store at ``path``, if there is one, without its duplicate detections.

    Format 1 did not correct pixel aspect, interlacing or mirroring. If its frames differ from
    those of ``video``, nothing is copied, so that the models run again.

    Args:
        path: A finished or unfinished store, which is kept.
        store: An empty store. The copy is one transaction in it.
        video: The frames from which both stores are filled.
    """
    if not path.exists():
        return
    with open_frame_store(path) as old_store:
        if not _has_same_frames(old_store, video):
            return
        max_n_frames: dict[str, tuple[int, int]] = {}
        for observation in old_store:
            number, indices = observation.number, _find_distinct_detections(observation)
            has_thumbnails = number % compute_thumbnail_step(video.rate) == 0
            thumbnails = [old_store.get_thumbnail(number, i) for i in indices if has_thumbnails]
            detections = [observation.sightings[index] for index in indices]
            class_png = old_store.get_class_png(number)
            store.add_frame(replace(observation, sightings=detections), thumbnails, class_png)
            for label, count in Counter(detection.label for detection in detections).items():
                if count > max_n_frames.get(MAX_N_SLOT_PREFIX + label, (0, 0))[0]:
                    max_n_frames[MAX_N_SLOT_PREFIX + label] = count, number
        for slot, old_priority in old_store.priorities.items():
            stored = old_store.get_image(slot)
            number, jpeg = stored.observation.number, stored.jpeg
            if slot.startswith(MAX_N_SLOT_PREFIX) and slot not in max_n_frames:
                continue
            priority, new_number = max_n_frames.get(slot, (old_priority, number))
            if new_number != number:
                jpeg = encode_image(video.read_frame(new_number).load_image(), ".jpg")
            store.set_image(slot, priority, new_number, jpeg)


def _has_same_frames(old_store: FrameStore, video: VideoSource) -> bool:
    for slot in old_store.priorities:
        stored = old_store.get_image(slot)
        try:
            frame = video.read_frame(stored.observation.number)
        except UserError:
            return False
        if stored.observation.pixel_aspect != 1 or stored.observation.size != frame.size:
            return False
        image = decode_image(encode_image(frame.load_image(), ".jpg"))
        if cv2.absdiff(image, decode_image(stored.jpeg)).mean() > _MAX_PIXEL_ERROR:
            return False
    return bool(old_store.priorities)


def _find_distinct_detections(observation: Observation) -> list[int]:
    """Return the indices of the ``sightings`` that repeat none with a higher score."""
    polygons = (
        detection.outline or [build_rectangle_polygon(*detection.box)]
        for detection in observation.sightings
    )
    masks = [Mask.from_segmentation(outline, observation.size) for outline in polygons]
    return find_distinct_masks(masks, [detection.label for detection in observation.sightings])
