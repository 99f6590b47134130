"""The completely checked frames as a LabelMe directory, for ``train --also``."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from uw_d2.annotations.formats.labelme import write_labelme
from uw_d2.annotations.instance_builders import (
    build_box_instance,
    build_mask_instance,
    format_score_description,
)
from uw_d2.errors import UserError
from uw_d2.media.image_io import write_image
from uw_d2.structures.dataset import IGNORE_LABEL, Instance
from uw_d2.structures.types import Size
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.verification.decision_log import VERIFIED_DIRECTORY
from uw_d2.survey.verification.decisions import Animal
from uw_d2.survey.verification.footage import read_frame_at
from uw_d2.survey.verification.frames import FrameState
from uw_d2.survey.verification.verifier import Verification
from uw_d2.utils.file_io import hash_bytes, write_bytes

LABELME_DIRECTORY = Path(VERIFIED_DIRECTORY, "labelme")
_HISTORY_FILE = ".written"
"""By image name, a hash of the frame's content and a hash of the JSON file as it was written."""
_DEFAULT_RADIUS = 0.05
"""Of an animal in a deployment without detections, relative to the frame's longer edge."""


def export_checked_frames(
    survey_directory: Path, verifications: Iterable[tuple[Deployment, Verification]]
) -> None:
    """Bring ``LABELME_DIRECTORY`` in ``survey_directory`` up to date with ``verifications``.

    An annotation file that a person has added or edited there is neither replaced nor deleted.

    Raises:
        UserError: The footage of a frame that must be written has moved or changed.
    """
    directory = survey_directory / LABELME_DIRECTORY
    history_path = directory / _HISTORY_FILE
    history = json.loads(history_path.read_bytes()) if history_path.exists() else {}
    frames = {
        _build_image_name(deployment, frame): (deployment, verification, frame)
        for deployment, verification in verifications
        for frame in verification.checked_frames
        if frame.is_complete
    }
    stale_names = history.keys() - frames.keys()
    for image_path in directory.glob("*/*.jpg"):
        name, json_path = (
            image_path.relative_to(directory).as_posix(),
            image_path.with_suffix(".json"),
        )
        if name in stale_names and _hash_annotation(json_path) == history[name][1]:
            json_path.unlink()
            image_path.unlink()
            with suppress(OSError):
                image_path.parent.rmdir()
    for name, (deployment, verification, frame) in frames.items():
        animals = [animal for animal in frame.animals if not animal.is_removed]
        anchor = verification.table.get_frame_anchor(frame.position)
        region = verification.table.hash_region(frame.position)
        content_hash = hash_bytes(repr((anchor, region, animals)).encode())
        json_path = (directory / name).with_suffix(".json")
        written_content_hash, written_hash = history.get(name, (None, None))
        if (file_hash := _hash_annotation(json_path)) and (
            file_hash != written_hash or content_hash == written_content_hash
        ):
            continue
        try:
            _write_frame(deployment, frame.position, animals, directory / name)
        except UserError as error:
            raise UserError(f"{LABELME_DIRECTORY / name} cannot be written. {error}") from None
        history[name] = content_hash, _hash_annotation(json_path)
        write_bytes(history_path, json.dumps(history).encode())


def _build_image_name(deployment: Deployment, frame: FrameState) -> str:
    if deployment.sample_rate:
        return f"{deployment.subdirectory}/frame_{round(1000 * frame.position):08d}.jpg"
    number = int(frame.position)
    return f"{deployment.subdirectory}/{deployment.files[number].stem[:100]}_{number}.jpg"


def _hash_annotation(path: Path) -> str | None:
    return hash_bytes(path.read_bytes()) if path.exists() else None


def _write_frame(
    deployment: Deployment, position: float, animals: list[Animal], image_path: Path
) -> None:
    image, valid_mask = read_frame_at(deployment, position)
    # Animals in an ignored region have no labels, and would be trained as background.
    write_image(image_path, image * valid_mask[..., None])
    size = image.shape[0], image.shape[1]
    instances = [_build_instance(animal, size) for animal in animals if not animal.is_point]
    # A point trains nothing, so its surroundings must not be trained as background.
    points = [animal for animal in animals if animal.is_point]
    for animal in points:
        (x, y), radius = animal.box[:2], _estimate_animal_radius(deployment, animal.label, size)
        corners = [x - radius, y - radius, x + radius, y + radius]
        instances.append(build_box_instance(IGNORE_LABEL, corners, size))
    write_labelme(image_path, size, list(filter(None, instances)))
    if points:
        document = json.loads((json_path := image_path.with_suffix(".json")).read_bytes())
        document["shapes"] += [
            {"label": animal.label, "points": [animal.box[:2]], "shape_type": "point", "flags": {}}
            for animal in points
        ]
        write_bytes(json_path, json.dumps(document).encode())


def _estimate_animal_radius(deployment: Deployment, label: str, size: Size) -> float:
    """Return half the longer edge of a large detection of the class ``label``, or of any class."""
    index = deployment.index
    lengths = (index.boxes[:, 2:] - index.boxes[:, :2]).max(1)
    for candidates in (lengths[index.instance_classes[index.class_indices] == label], lengths):
        if len(candidates):
            return float(np.quantile(candidates, 0.9)) / 2
    return _DEFAULT_RADIUS * max(size)


def _build_instance(animal: Animal, size: Size) -> Instance | None:
    description = "" if animal.score is None else format_score_description(animal.score)
    if animal.outline:
        return build_mask_instance(animal.label, animal.outline, size, description=description)
    return build_box_instance(animal.label, list(animal.box), size, description=description)
