"""Transect videos with known ground truth: instances are discs of one primary color per class."""

import csv

import av
import cv2
import numpy as np

from reference.synthetic_video import build_camera_path, write_video

CLASSES = ("echinus", "holothurian", "starfish")
FRAME_SIZE, RADIUS = (360, 640), 16


def write_transect_video(
    path,
    seed=0,
    frame_count=20,
    background_width=1400,
    jitter=30,
    dropout_probability=0.0,
    frame_rate=5,
):
    """Return the instance count by class. A dropout makes an instance gray for 1 to 3 frames."""
    rng, (height, width) = np.random.default_rng(seed), FRAME_SIZE
    noise = rng.integers(70, 150, (55, background_width // 8), dtype=np.uint8)
    gray = cv2.resize(noise, (background_width, 440), interpolation=cv2.INTER_CUBIC)
    background = np.dstack([gray] * 3)
    grid = [(x, y) for x in range(60, background_width - 40, 70) for y in range(120, 330, 70)]
    centers = np.array([point for point in grid if rng.random() < 0.45])
    centers += rng.integers(-12, 13, centers.shape)
    class_ids = rng.integers(3, size=len(centers))
    dropouts = np.zeros((frame_count, len(centers)), bool)
    for frame_index, instance_index in np.argwhere(
        rng.random(dropouts.shape) < dropout_probability
    ):
        dropouts[frame_index : frame_index + rng.integers(1, 4), instance_index] = True

    def render_frame(offset, frame_dropouts):
        image = background[offset[1] :, offset[0] :][:height, :width].copy()
        instances = zip(centers - offset, class_ids, frame_dropouts, strict=True)
        for center, class_id, is_dropped in instances:
            color = (40, 40, 40) if is_dropped else (255 * np.eye(3)[class_id]).tolist()
            cv2.circle(image, center.tolist(), RADIUS, color, -1)
        return image

    offsets = build_camera_path((440 - height, background_width - width), frame_count, jitter, seed)
    write_video(path, map(render_frame, offsets, dropouts), frame_rate)
    return dict(zip(CLASSES, np.bincount(class_ids, minlength=3).tolist(), strict=True))


def detect_by_color(image):
    """Return an exported model's outputs: boxes, scores, classes, masks and mask boxes."""
    boxes, class_ids, masks = [], [], []
    for class_id, color in enumerate(np.eye(3)):
        bitmap = cv2.inRange(image, 170 * color, 90 + 165 * color)
        for x, y, width, height, area in cv2.connectedComponentsWithStats(bitmap)[2][1:]:
            if area > 100:
                boxes.append([x, y, x + width, y + height])
                class_ids.append(class_id)
                masks.append(cv2.resize(bitmap[y : y + height, x : x + width], (32, 32)) / 255)
    boxes, scores = np.float32(boxes).reshape(-1, 4), np.full(len(boxes), 0.9, np.float32)
    return boxes, scores, np.int64(class_ids), np.float32(masks), boxes


def decode_video(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
