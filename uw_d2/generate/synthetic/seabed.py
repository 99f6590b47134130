"""Synthetic seabed images with exact labels, for the demo and the tests."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from uw_d2.annotations.formats.labelme import write_labelme
from uw_d2.annotations.instance_builders import build_mask_instance, flatten_points
from uw_d2.generate.synthetic.animals import (
    SPRITE_FACTORIES,
    SPRITE_SIZE,
    Array,
    Sprite,
    compute_shading,
    sample_noise,
)
from uw_d2.media.image_io import write_image
from uw_d2.structures.types import ImageArray, Size
from uw_d2.utils.progress import map_with_progress

type LabeledPolygon = tuple[str, list[list[float]]]
"""A class name and XY points in pixels."""

# The color of the veiling light, and the attenuation coefficients of red, green and blue.
_WATER_TYPES = (
    ((0.13, 0.5, 0.36), (1.0, 0.5, 0.7)),
    ((0.05, 0.4, 0.58), (1.2, 0.55, 0.45)),
    ((0.1, 0.48, 0.5), (1.1, 0.5, 0.55)),
)


def write_seabed_dataset(
    output_directory: Path, image_counts: Mapping[str, int], size: Size = (360, 640), seed: int = 0
) -> None:
    """Write a LabelMe dataset of synthetic images.

    Args:
        output_directory: Receives one subdirectory per split.
        image_counts: The number of images, by split name.
        size: The height and width of the images.
        seed: The same seed gives the same dataset.
    """
    names = [
        f"{split}/{split}_{index:03d}"
        for split, count in image_counts.items()
        for index in range(count)
    ]

    def write_sample(index: int) -> None:
        image, polygons = draw_seabed_image(np.random.default_rng([seed, index]), size)
        image_path = output_directory / f"{names[index]}.jpg"
        write_image(image_path, image)
        instances = (
            build_mask_instance(label, [flatten_points(points)], size, description="synthetic")
            for label, points in polygons
        )
        write_labelme(image_path, size, list(filter(None, instances)))

    map_with_progress(write_sample, range(len(names)), "Drawing")


def draw_seabed_image(rng: Generator, size: Size) -> tuple[ImageArray, list[LabeledPolygon]]:
    """Draw an oblique view of animals on sand and stones, through turbid water.

    Args:
        rng: Determines the image.
        size: The height and width.

    Returns:
        The RGB image, and one polygon per animal.
    """
    canvas = _draw_background(rng, size)
    is_occupied = np.zeros(size, bool)
    polygons = []
    for label in rng.choice(list(SPRITE_FACTORIES), rng.integers(5, 12)).tolist():
        proximity = rng.random()
        length = int(min(size) * (0.13 + 0.14 * proximity) * rng.uniform(0.85, 1.25))
        top, left = int(proximity * (size[0] - length)), int(rng.integers(size[1] - length))
        slices = np.s_[top : top + length, left : left + length]
        if not is_occupied[slices].any():
            sprite = SPRITE_FACTORIES[label](rng)
            is_occupied[slices] = _composite_sprite(sprite, canvas[slices]) > 0
            points = _trace_contour(sprite) * length / SPRITE_SIZE + (left, top)
            polygons.append((label, points.round(2).tolist()))
    return _apply_water_model(canvas, rng), polygons


def _draw_background(rng: Generator, size: Size) -> Array:
    # Drawn at twice the height and then compressed toward the top, which gives the perspective.
    texture_size = 2 * size[0], size[1]

    def sample_texture(feature_size: float) -> Array:
        return sample_noise(rng, texture_size, feature_size)

    rows = np.arange(texture_size[0], dtype=np.float32)[:, None]
    ripples = np.sin(rows / rng.uniform(4, 7) + 2.5 * sample_texture(90))
    rock = sample_texture(130) + 0.4 * sample_texture(35) + 0.12 * sample_texture(9)
    rock = (rock - rng.uniform(0.4, 1.2)).clip(0)
    pebbles = (sample_texture(11) + 0.5 * sample_texture(80) - 1.9).clip(0)
    stone_weight = (8 * (rock + pebbles)).clip(0, 1)
    height_map = 22 * np.sqrt(rock + 0.01) + 7 * pebbles + (1 - stone_weight) * 1.3 * ripples
    height_map += (0.22 + 0.4 * stone_weight) * sample_texture(2.5)

    sand = np.array([0.86, 0.76, 0.58], np.float32) * rng.uniform(0.85, 1.05)
    algae = sample_texture(14).clip(0, 1)[..., None] * np.array([-0.14, -0.04, -0.16])
    color = sand + stone_weight[..., None] * (np.array([0.5, 0.46, 0.42]) + algae - sand)
    color *= compute_shading(height_map) * (1 + 0.06 * sample_texture(50))[..., None]
    y, x = np.mgrid[: size[0], : size[1]].astype(np.float32)
    source_y = (texture_size[0] - 1) * np.log1p(1.5 * y / size[0]) / np.float32(np.log(2.5))
    return cv2.remap(color.astype(np.float32), x, source_y, cv2.INTER_LINEAR)


def _composite_sprite(sprite: Sprite, patch: Array) -> Array:
    """Draw ``sprite`` and its shadow onto ``patch`` in place, and return its opacity there."""
    rgba = np.dstack([sprite.color * sprite.opacity[..., None], sprite.opacity])
    rgba = cv2.resize(rgba, patch.shape[:2], interpolation=cv2.INTER_AREA)
    color, opacity = rgba[..., :3], rgba[..., 3]
    shifted_opacity = np.pad(opacity, ((len(patch) // 25, 0), (0, 0)))[: len(patch)]
    shadow = cv2.GaussianBlur(shifted_opacity, (0, 0), len(patch) / 35)
    patch *= ((1 - 0.6 * shadow) * (1 - opacity))[..., None]
    patch += color
    return opacity


def _trace_contour(sprite: Sprite) -> Array:
    bitmap = sprite.mask.astype(np.uint8)
    contours, _ = cv2.findContours(bitmap, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return cv2.approxPolyDP(max(contours, key=len), 0.8, closed=True)[:, 0] + 0.5


def _apply_water_model(reflectance: Array, rng: Generator) -> ImageArray:
    """Add caustics, attenuation, backscatter, particles and sensor noise to ``reflectance``."""
    size = reflectance.shape[0], reflectance.shape[1]
    veiling_light, attenuation = np.array(_WATER_TYPES[rng.integers(len(_WATER_TYPES))], np.float32)
    row_depth = np.linspace(1, 0, size[0], dtype=np.float32)[:, None]
    distance = rng.uniform(0.6, 1.2) * (
        0.6 + 1.9 * row_depth**2 + 0.08 * sample_noise(rng, size, 150)
    )
    caustics = np.exp(-5 * np.abs(sample_noise(rng, size, 28)))
    transmission = np.exp(-distance[..., None] * attenuation)
    direct_light = reflectance * (0.92 + 0.2 * caustics)[..., None] * transmission
    radiance = direct_light + veiling_light * (1 - transmission)
    particles = cv2.GaussianBlur((rng.random(size) > 0.9994).astype(np.float32), (0, 0), 0.9)
    noise = particles + 0.005 * sample_noise(rng, size, 1)
    radiance = cv2.GaussianBlur(radiance, (0, 0), 0.6) + noise[..., None]
    image: ImageArray = (255 * radiance).clip(0, 255).astype(np.uint8)
    return image
