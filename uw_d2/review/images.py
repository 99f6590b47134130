"""Thumbnails, frames and clips for the page. They are decoded without the session's lock."""

import base64
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from uw_d2.media.image_io import decode_image, encode_image
from uw_d2.media.visualizer import downscale_to_fit
from uw_d2.review.frame_api import find_frame
from uw_d2.review.request_fields import Json, RequestFields
from uw_d2.review.session import ReviewSession
from uw_d2.structures.types import ImageArray
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.thumbnails import encode_thumbnail
from uw_d2.survey.verification.footage import read_frame_at

type Decoder = Callable[[], bytes | Json]
"""Returns a JPEG, or a JSON object."""

_MAX_FRAME_SIZE, _MAX_STILL_SIZE, _MAX_CLIP_SIZE = 8192, 1920, 960
_CLIP_RADIUS_SECONDS, _CLIP_RATE = 1.5, 12
_IGNORED_BRIGHTNESS_DIVISOR = 5


def prepare_frame_image(session: ReviewSession, fields: RequestFields) -> Decoder:
    """Return the decoder of ``deployment``'s frame at ``position``, darkened where ignored."""
    index, frame = find_frame(session, fields)

    def decode_frame() -> bytes:
        image, valid_mask = read_frame_at(session.survey.deployments[index], frame.position)
        image = _enhance_image(image, fields)
        if not valid_mask.all():
            image = np.where(valid_mask[..., None], image, image // _IGNORED_BRIGHTNESS_DIVISOR)
        return encode_image(downscale_to_fit(image, _MAX_FRAME_SIZE), ".jpg")

    return decode_frame


def prepare_thumbnail(session: ReviewSession, fields: RequestFields) -> Decoder:
    """Return the decoder of the thumbnail of ``track`` in ``deployment``."""
    deployment, track_id, path, best_index = _find_track(session, fields)

    def decode_thumbnail() -> bytes:
        if not (jpeg := deployment.read_thumbnail(track_id) if track_id > 0 else None):
            position, *box = path[best_index].tolist()
            jpeg = encode_thumbnail(read_frame_at(deployment, position)[0], box)
        if _is_enhanced(fields):
            return encode_image(_enhance_image(decode_image(jpeg), fields), ".jpg")
        return jpeg

    return decode_thumbnail


def prepare_track_frame(session: ReviewSession, fields: RequestFields) -> Decoder:
    """Return the decoder of a clip that has only the frame of the track's thumbnail."""
    deployment, _, path, best_index = _find_track(session, fields)

    def decode_frame() -> Json:
        image, _ = read_frame_at(deployment, position := float(path[best_index, 0]))
        box = path[best_index, 1:] / np.tile(image.shape[1::-1], 2)
        time = position if deployment.sample_rate else None
        return _build_clip([(time, downscale_to_fit(image, _MAX_STILL_SIZE), box)], fields)

    return decode_frame


def prepare_track_clip(session: ReviewSession, fields: RequestFields) -> Decoder:
    """Return the decoder of the video around the track's thumbnail.

    The clip is a list of JPEGs, since browsers cannot play many cameras' codecs.
    """
    deployment, _, path, best_index = _find_track(session, fields)
    if not deployment.sample_rate:
        return prepare_track_frame(session, fields)
    times, margin = path[:, 0], 0.5 / deployment.sample_rate

    def decode_clip() -> Json:
        start, end = (float(times[best_index]) + sign * _CLIP_RADIUS_SECONDS for sign in (-1, 1))
        frames = []
        for frame in deployment.iterate_frames(max(start, 0), end, _CLIP_RATE):
            (height, width), time, box = frame.size, frame.time or 0, None
            if times[0] - margin <= time <= times[-1] + margin:
                box = np.array([np.interp(time, times, column) for column in path.T[1:]])
                box /= (width, height, width, height)
            scale = min(_MAX_CLIP_SIZE / max(height, width), 1)
            frames.append(
                (time, frame.load_image((round(scale * height), round(scale * width))), box)
            )
        return _build_clip(frames, fields)

    return decode_clip


def _find_track(
    session: ReviewSession, fields: RequestFields
) -> tuple[Deployment, int, NDArray[np.float64], int]:
    """Return the deployment, the track's ID, its ``(T, 5)`` path, and its thumbnail's row."""
    index = session.get_deployment_index(fields)
    verification = session.verifications[index]
    table, track_id = verification.table, fields.get_integer("track", verification.tracks)
    anchor = verification.track_verifier.get_anchor(track_id)
    path = table.convert_to_path(anchor)
    best_index = len(path) // 2
    if individual := table.index.individuals.get(track_id):
        best_position = table.positions[table.index.get_frame_index(individual.best_number)]
        best_index = int(path[:, 0].searchsorted(best_position))
    return session.survey.deployments[index], track_id, path, best_index


def _is_enhanced(fields: RequestFields) -> bool:
    return fields.has_value("enhance") and bool(fields.get_integer("enhance", range(2)))


def _enhance_image(image: ImageArray, fields: RequestFields) -> ImageArray:
    """Correct the color and contrast of ``image`` if the field ``enhance`` is 1."""
    if not _is_enhanced(fields):
        return image
    from uw_d2.enhance.registry import enhance  # Importing Numba would delay the start.

    return enhance(image)


def _build_clip(
    frames: Sequence[tuple[float | None, ImageArray, NDArray[np.float64] | None]],
    fields: RequestFields,
) -> Json:
    """Encode ``frames``, each a time, an image, and a normalized box if the track is in it."""
    return {
        "frames": [
            {
                "time": time,
                "image": "data:image/jpeg;base64,"
                + base64.b64encode(
                    encode_image(_enhance_image(image, fields), ".jpg", 85)
                ).decode(),
                "box": None if box is None else box.tolist(),
            }
            for time, image, box in frames
        ]
    }
