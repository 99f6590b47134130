"""Survey benchmarks: track counts against single-image counts, and the time of each stage."""

import subprocess
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aod_training.training import find_images
from benchmarks.timing import Table
from reference.synthetic_video import build_camera_path, render_frames, write_video
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.loading import load_model
from uw_d2.media.image_io import read_image
from uw_d2.media.resize import resize_image
from uw_d2.media.video_source import VideoSource
from uw_d2.survey.camera_motion import Texture, estimate_motion
from uw_d2.survey.frame_store import read_frame_store
from uw_d2.survey.settings import Settings
from uw_d2.survey.track_aggregation import TrackAggregator
from uw_d2.workflows.survey import survey

_PEER_SCRIPT = """
import sys, time
from ultralytics import YOLO
model, video, stride = YOLO("yolo26n-seg.yaml"), sys.argv[1], int(sys.argv[2])
next(model.track(video, stream=True, verbose=False))
model, start, cpu_start = YOLO("yolo26n-seg.yaml"), time.perf_counter(), time.process_time()
frames = sum(1 for _ in model.track(video, stream=True, verbose=False, vid_stride=stride))
print(frames, time.perf_counter() - start, time.process_time() - cpu_start)
"""


def measure_pans(model: Path, image_directory: Path, image_slice: slice) -> Table:
    """Compare the tracks in a pan over each image with the detections in the image itself.

    A square crop crosses the image in four seconds, with a jitter of a tenth of its width.

    Args:
        model: An instance model.
        image_directory: The directory of landscape images.
        image_slice: The images to use.
    """
    predictor, counts_by_video = load_model(model), {}
    assert isinstance(predictor, InstancePredictor)
    with tempfile.TemporaryDirectory() as directory:
        input_directory, output_directory = Path(directory, "in"), Path(directory, "out")
        for index, path in enumerate(find_images(image_directory)[image_slice]):
            image = read_image(path)
            input_size = predictor.get_input_size(image.shape[:2])
            height, width = (length // 2 * 2 for length in input_size)
            image, name = resize_image(image, (height, width)), f"{index}.mp4"
            counts_by_video[name] = predictor(image).counts()
            offsets = build_camera_path((0, width - height), 20, height / 10, index)
            write_video(input_directory / name, render_frames(image, offsets, (height, height)), 5)
        rows = survey(model, [input_directory], output_directory, Settings(review=0)).rows
    detection_counts, track_counts, errors = Counter[str](), Counter[str](), Counter[str]()
    for row in rows:
        detection_count = counts_by_video[row["video"]][row["class"]]
        for name in (row["class"], "all"):
            detection_counts[name] += detection_count
            track_counts[name] += row["tracks"]
            errors[name] += abs(row["tracks"] - detection_count)
    return [
        {
            "class": name,
            "in the stills": str(detection_counts[name]),
            "tracks": str(track_counts[name]),
            "difference": f"{track_counts[name] / max(detection_counts[name], 1) - 1:+.0%}",
            "mean error a pan": f"{errors[name] / len(counts_by_video):.2f}",
        }
        for name in (*predictor.classes, "all")
    ]


def write_dive_video(
    path: Path, image_directory: Path, seconds: int, zoom: int = 3, rate: int = 30
) -> None:
    """Write a video that pans over a row of images, at five seconds per image.

    Args:
        path: The MP4 file to write.
        image_directory: The directory of images, which are repeated as needed.
        seconds: The video's duration.
        zoom: The frame size, as a multiple of 640x360.
        rate: Frames per second.
    """
    image_paths = islice(cycle(find_images(image_directory)), seconds // 5 + 1)
    background = np.hstack(
        [resize_image(read_image(image_path), (360, 640)) for image_path in image_paths]
    )
    offsets = build_camera_path((0, background.shape[1] - 640), rate * seconds, 2, 0)
    write_video(path, render_frames(background, offsets, (360, 640), zoom), rate)


def measure_survey_speed(
    model: Path, image_directory: Path, seconds: int, peer_python: Path | None
) -> Table:
    """Time a survey of a synthetic video, its stages, and Ultralytics. Imports are not timed.

    Args:
        model: An instance model.
        image_directory: The images from which the video is rendered.
        seconds: The video's duration.
        peer_python: A Python interpreter that has Ultralytics, or ``None`` to skip it.
    """
    with tempfile.TemporaryDirectory() as directory:
        video, output_directory = Path(directory, "dive.mp4"), Path(directory, "out")
        write_dive_video(video, image_directory, seconds)
        survey(model, [video], Path(directory, "warmup"), Settings(end=1))
        start = _read_clocks()
        survey(model, [video], output_directory)
        total = _read_clocks() - start
        durations = _time_stages(model, video, output_directory)
        durations["those three"] = np.sum(list(durations.values()), axis=0)
        durations["the whole survey"] = total
        if peer_python:
            command: list[str | Path] = [peer_python, "-c", _PEER_SCRIPT, video, "6"]
            process = subprocess.run(command, capture_output=True, check=True)
            durations["Ultralytics' `track`"] = np.array(process.stdout.split()[-2:], float)
    return [
        {
            "work": name,
            "seconds": f"{elapsed:.1f}",
            "to the survey": f"{elapsed / total[0]:.2f}x",
            "CPU seconds": f"{cpu_time:.1f}",
        }
        for name, (elapsed, cpu_time) in durations.items()
    ]


def _read_clocks() -> NDArray[np.float64]:
    """Return the wall-clock time and the CPU time of all threads, in seconds."""
    return np.array([time.perf_counter(), time.process_time()])


def _time_stages(
    model: Path, video: Path, survey_directory: Path
) -> dict[str, NDArray[np.float64]]:
    predictor, settings, timestamps = load_model(model), Settings(), [_read_clocks()]
    frames = [
        (frame.size, frame.load_image(predictor.get_input_size(frame.size)))
        for frame in VideoSource([video], settings.rate).iterate_frames()
    ]
    timestamps.append(_read_clocks())
    for _, image in frames:
        predictor(image)
    timestamps.append(_read_clocks())
    textures = [Texture.from_image(image, size, settings) for size, image in frames]
    list(map(estimate_motion, textures, textures[1:]))
    with read_frame_store(next(survey_directory.glob("journals/*.sqlite"))) as store:
        TrackAggregator(store, settings.rate)
    timestamps.append(_read_clocks())
    return dict(zip(("decoding", "model", "tracking"), np.diff(timestamps, axis=0), strict=True))
