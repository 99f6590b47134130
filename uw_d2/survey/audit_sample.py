"""The random sample of an audit: frames in drawing order, with random points for cover."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from uw_d2.media.image_io import decode_image
from uw_d2.structures.types import IGNORE_INDEX
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.estimation import POINTS_PER_FRAME, compute_draw_priorities
from uw_d2.survey.frame_store import FrameStore
from uw_d2.survey.manifest import Survey
from uw_d2.utils.file_io import hash_bytes

MAX_FRAME_COUNT = 10_000
_CANDIDATE_POINT_COUNT = 10_000


@dataclass
class AuditPoint:
    """A random pixel ``(x, y)`` of a frame, with the model's class and the verified one."""

    index: int
    x: int
    y: int
    predicted: str
    verified: str | None = None


@dataclass
class AuditFrame:
    """A drawn frame.

    Attributes:
        id: Identifies the frame by its footage and time, whatever the model.
        video: The name of its deployment.
        number: The value of the ``frame`` column.
        time: Seconds from the deployment's first frame. ``None`` in an image set.
        image: File name in an image set. ``None`` in a video.
        position: Its index among the frames of all deployments.
        predicted: The model's count of each class.
        verified: The verified count of each class that has one.
        points: Empty if the survey measures no cover.
    """

    id: str
    video: str
    number: int
    time: float | None
    image: str | None
    position: int
    predicted: dict[str, int]
    verified: dict[str, int] = field(default_factory=dict)
    points: list[AuditPoint] = field(default_factory=list)


def draw_frames(
    survey: Survey, frame_count: int, earlier_frames: Collection[tuple[str, int]] = ()
) -> list[AuditFrame]:
    """Return the first frames in the drawing order, which depends only on the footage.

    Args:
        survey: All of its frames have the same probability.
        frame_count: The minimum number to draw, if the survey has as many.
        earlier_frames: The ID and number of frames that were drawn before. The sample extends to
            the last of them, so that added footage does not displace verified frames.
    """
    deployments = survey.deployments
    lengths = [len(deployment.index.frame_numbers) for deployment in deployments]
    deployment_indices = np.repeat(np.arange(len(deployments)), lengths)
    offsets = np.cumsum([0, *lengths])
    priorities = [
        compute_draw_priorities(int(_get_seed(deployment)[:16], 16), deployment.index.frame_numbers)
        for deployment in deployments
    ]
    frames, id_counts = [], Counter[str]()
    for position in np.concatenate(priorities).argsort(stable=True)[:MAX_FRAME_COUNT].tolist():
        deployment_index = deployment_indices[position]
        frame = _build_frame(
            deployments[deployment_index], position - offsets[deployment_index], position
        )
        id_counts[frame.id] += 1
        if id_counts[frame.id] > 1:  # The survey has copies of this footage.
            frame.id += f"-{id_counts[frame.id]}"
        frames.append(frame)
        if (frame.id, frame.number) in earlier_frames:
            frame_count = max(frame_count, len(frames))
    del frames[frame_count:]
    for deployment in deployments if survey.semantic_classes else ():
        if members := [frame for frame in frames if frame.video == deployment.name]:
            with deployment.open_store() as store:
                for frame in members:
                    frame.points = _draw_points(frame, store, survey.semantic_classes)
    return frames


def _get_seed(deployment: Deployment) -> str:
    """The first file's hash does not change when chapters or images are appended."""
    return next(iter(deployment.file_hashes), deployment.footage_hash)


def _build_frame(deployment: Deployment, frame_index: int, position: int) -> AuditFrame:
    index, time, image = deployment.index, None, None
    number = int(index.frame_numbers[frame_index])
    if deployment.sample_rate:
        key = str(time := round(float(index.times[frame_index]), 3))
    elif deployment.files:
        key, image = deployment.file_hashes[number], deployment.files[number].name
    else:
        key = str(number)
    # The letter keeps a spreadsheet from reading the ID as a number.
    frame_id = "f" + hash_bytes(f"{_get_seed(deployment)} {key}".encode())[:15]
    counts = zip(index.instance_classes.tolist(), index.counts[frame_index].tolist(), strict=True)
    return AuditFrame(frame_id, deployment.name, number, time, image, position, dict(counts))


def _draw_points(frame: AuditFrame, store: FrameStore, classes: Sequence[str]) -> list[AuditPoint]:
    """Draw uniformly from the pixels that count as cover."""
    class_png, size = store.get_class_png(frame.number), store.get_observation(frame.number).size
    if class_png is None:
        return []
    class_map = decode_image(class_png)
    generator = np.random.default_rng(int(frame.id[1:16], 16))
    fractions = generator.random((_CANDIDATE_POINT_COUNT, 2))
    class_indices = class_map[*(fractions * class_map.shape).astype(int).T]
    points = []
    for index in np.flatnonzero(class_indices != IGNORE_INDEX)[:POINTS_PER_FRAME].tolist():
        y, x = (fractions[index] * size).astype(int).tolist()
        points.append(AuditPoint(index + 1, x, y, classes[class_indices[index]]))
    return points
