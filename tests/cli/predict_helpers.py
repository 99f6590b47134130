"""Inputs for `uw-d2 predict` with the `network_calls` fixture, and readers of its outputs."""

import cv2
import numpy as np

from tests.helpers import save_image


def build_disc_image(disc_count, channel=0, size=(360, 640)):
    """Gray, with discs of radius 20 in one primary color. Disc `n` is at `(40 + 60 * n, 100)`."""
    image = np.full((*size, 3), 110, np.uint8)
    for index in range(disc_count):
        cv2.circle(image, (40 + 60 * index, 100), 20, (255 * np.eye(3)[channel]).tolist(), -1)
    return image


def write_disc_images(directory, disc_counts):
    """Write a PNG file for each name in the dict `disc_counts`, and return `directory`."""
    for name, disc_count in disc_counts.items():
        save_image(directory / name, build_disc_image(disc_count), compress_level=1)
    return directory


def read_files(directory):
    """Return the content of the visible files by relative name, without the journal."""
    paths = (x for x in directory.rglob("[!.]*") if x.is_file() and x.suffix != ".jsonl")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
