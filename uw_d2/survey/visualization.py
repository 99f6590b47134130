"""The images of a survey: MaxN frames, thumbnails, the overlay video and review frames."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from uw_d2.annotations.formats.labelme import write_labelme
from uw_d2.annotations.instance_builders import (
    build_box_instance,
    build_mask_instance,
    convert_class_map_to_instances,
    format_score_description,
)
from uw_d2.media.frame_source import SourceFrame
from uw_d2.media.image_io import decode_image, write_image
from uw_d2.media.resize import resize_class_map
from uw_d2.media.video_source import VideoSource
from uw_d2.media.visualizer import (
    OverlayItem,
    downscale_to_fit,
    draw_class_map,
    draw_overlay_items,
    get_class_color,
)
from uw_d2.structures.dataset import Instance
from uw_d2.structures.masks import Mask
from uw_d2.structures.types import ImageArray, Size
from uw_d2.survey.frame_store import COVER_SLOT, MAX_N_SLOT_PREFIX, FrameDetection, StoredImage
from uw_d2.survey.measurements import Measurements, ResultRow
from uw_d2.survey.sources import SurveySource
from uw_d2.utils.file_io import hash_bytes, write_bytes

_MAX_FIGURE_SIZE, _MAX_OVERLAY_SIZE = 1920, 1280
_MAX_GALLERY_THUMBNAILS = 24


def write_figures(measurements: Measurements, result: ResultRow, directory: Path) -> None:
    """Write the MaxN frames, the thumbnails and the cover frame of one source.

    Args:
        measurements: The source's measurements.
        result: The output of ``compute_result``, to which the file names are added.
        directory: The output directory. Files are numbered, since a class name can be any text.
    """
    store, classes = measurements.store, measurements.instance_classes
    for class_number, name in enumerate(classes, 1):
        class_result = result["counts"][name]
        class_result |= {"picture": None, "max_n_image": None}
        if MAX_N_SLOT_PREFIX + name in store.priorities:
            stored = store.get_image(MAX_N_SLOT_PREFIX + name)
            observation, file_name = stored.observation, f"maxn-{class_number}.jpg"
            detections = (
                detection for detection in observation.sightings if detection.label == name
            )
            captioned = [(str(number), detection) for number, detection in enumerate(detections, 1)]
            figure = _draw_detections(_decode_figure(stored), observation.size, captioned, classes)
            class_result |= {"picture": file_name, "max_n_image": observation.image}
            write_image(directory / file_name, figure)
        class_result["gallery"] = _write_gallery(measurements, name, directory)
    if COVER_SLOT in store.priorities and (stored := store.get_image(COVER_SLOT)).class_png:
        class_map = decode_image(stored.class_png)
        figure = draw_class_map(_decode_figure(stored), class_map, measurements.semantic_classes)
        result["cover_picture"] = "cover.jpg"
        write_image(directory / "cover.jpg", figure)


def write_overlay(measurements: Measurements, video: VideoSource, output_path: Path) -> None:
    """Draw ``measurements`` on the sampled frames of ``video``, and write ``output_path``."""
    samples = measurements.iterate_frames()
    next_sample = next(samples, None)

    def draw_frame(frame: SourceFrame) -> ImageArray | None:
        nonlocal next_sample
        if not next_sample or frame.number < next_sample[0].number:
            return None
        (observation, individual_ids), next_sample = next_sample, next(samples, None)
        height, width = observation.size
        scale = min(_MAX_OVERLAY_SIZE / max(height, width), 1)
        image = frame.load_image((round(height * scale), round(width * scale)))
        if class_png := measurements.store.get_class_png(observation.number):
            image = draw_class_map(image, decode_image(class_png), measurements.semantic_classes)
        captioned = [
            (f"{detection.label} {individual_id or '?'}", detection)
            for detection, individual_id in zip(observation.sightings, individual_ids, strict=True)
        ]
        return _draw_detections(image, observation.size, captioned, measurements.instance_classes)

    video.rewrite_video(output_path, draw_frame)


def write_review_frames(measurements: Measurements, directory: Path, source: SurveySource) -> None:
    """Write the most uncertain frames with their predictions as LabelMe files.

    A frame is never written twice, because the user may have corrected or deleted it.

    Args:
        measurements: The source's measurements.
        directory: The output directory.
        source: The footage. Pixels outside its boundaries, or ignored, are filled with black.
    """
    history_path = directory / ".offered"
    written_hashes = history_path.read_text("ascii").split() if history_path.exists() else []
    for slot in measurements.store.review_slots:
        stored = measurements.store.get_image(slot)
        observation, image_hash = stored.observation, hash_bytes(stored.jpeg)[:8]
        milliseconds, size = round(1000 * (observation.time or 0)), observation.size
        stem = Path(observation.image).stem if observation.image else f"frame_{milliseconds:08d}"
        image_path = directory / f"{image_hash}_{stem}.jpg"
        if image_hash in written_hashes or image_path.with_suffix(".json").exists():
            continue
        # Instances in an ignored region have no labels, and would be trained as background.
        settings = source.get_frame_settings(measurements.settings, observation.number)
        valid_mask = settings.compute_valid_mask(size, size)[..., None]
        if valid_mask.all():
            write_bytes(image_path, stored.jpeg)
        else:
            write_image(image_path, decode_image(stored.jpeg) * valid_mask)
        instances = (
            [_build_instance(detection, size) for detection in observation.sightings]
            if measurements.instance_classes
            else _build_region_instances(stored, measurements.semantic_classes)
        )
        write_labelme(image_path, size, list(filter(None, instances)))
        written_hashes.append(image_hash)
        write_bytes(history_path, "\n".join(written_hashes).encode())


def _write_gallery(measurements: Measurements, class_name: str, directory: Path) -> list[ResultRow]:
    """Write thumbnails of individuals of ``class_name``, and return their gallery entries."""
    candidates = [
        (individual_id, track)
        for individual_id, track in measurements.aggregator.individuals.items()
        if track.label == class_name and track.best.has_thumbnail
    ]
    if not candidates:
        return []
    # Evenly spaced instead of by score, so that false positives appear at their true frequency.
    positions = np.linspace(0, len(candidates), _MAX_GALLERY_THUMBNAILS, endpoint=False)
    entries = []
    for index in np.unique(positions.astype(int)).tolist():
        individual_id, track = candidates[index]
        file_name, thumbnail = f"individuals/{individual_id}.jpg", track.best
        jpeg = measurements.store.get_thumbnail(thumbnail.frame_number, thumbnail.detection_index)
        write_bytes(directory / file_name, jpeg)
        entries.append({"number": individual_id, "file": file_name, "score": track.score})
    return entries


def _decode_figure(stored: StoredImage) -> ImageArray:
    return downscale_to_fit(decode_image(stored.jpeg), _MAX_FIGURE_SIZE)


def _draw_detections(
    image: ImageArray,
    frame_size: Size,
    captioned_detections: Iterable[tuple[str, FrameDetection]],
    classes: Sequence[str],
) -> ImageArray:
    """Draw detections with coordinates in ``frame_size`` on ``image``, which may be downscaled."""
    size, scale = (image.shape[0], image.shape[1]), image.shape[1] / frame_size[1]
    items = []
    for caption, detection in captioned_detections:
        left, top, right, bottom = (scale * value for value in detection.box)
        polygons = [[scale * value for value in polygon] for polygon in detection.outline]
        mask = Mask.from_segmentation(polygons, size) if polygons else None
        color = get_class_color(classes.index(detection.label))
        items.append(OverlayItem(caption, color, (left, top, right, bottom), mask))
    return draw_overlay_items(image, items)


def _build_instance(detection: FrameDetection, size: Size) -> Instance | None:
    label, description = detection.label, format_score_description(detection.score)
    if detection.outline:
        return build_mask_instance(label, detection.outline, size, description=description)
    return build_box_instance(label, list(detection.box), size, description=description)


def _build_region_instances(
    stored: StoredImage, classes: Sequence[str]
) -> Sequence[Instance | None]:
    class_map = resize_class_map(decode_image(stored.class_png or b""), stored.observation.size)
    return convert_class_map_to_instances(class_map, classes)
