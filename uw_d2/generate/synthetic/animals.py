"""Procedural sprites of a sea urchin, a starfish and a sea cucumber, viewed from above."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from uw_d2.structures.types import Size

type Array = NDArray[Any]

SPRITE_SIZE = 160
"""The height and width at which a sprite is drawn, before it is resized into the image."""
_Y, _X = (np.mgrid[:SPRITE_SIZE, :SPRITE_SIZE] + 0.5) / (SPRITE_SIZE / 2) - 1
_RADIUS, _ANGLE = np.hypot(_X, _Y), np.arctan2(_Y, _X)


@dataclass(frozen=True)
class Sprite:
    """One animal, as arrays whose height and width are ``SPRITE_SIZE``."""

    color: Array
    """RGB reflectance in [0, 1]."""
    opacity: Array
    mask: Array
    """The ground truth: for an urchin, its dense spines but not their tips."""


def sample_noise(rng: Generator, size: Size, feature_size: float) -> Array:
    """Sample smooth noise of ``size`` from ``rng``, with features ``feature_size`` pixels wide.

    Its standard deviation is about 1.
    """
    coarse = rng.standard_normal([int(length / feature_size) + 2 for length in size], np.float32)
    return cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)


def compute_shading(height_map: Array) -> Array:
    """Return the ``(H, W, 1)`` brightness of the ``(H, W)`` ``height_map``, lit from the top."""
    slope_y, slope_x = np.gradient(height_map)
    incidence = (0.8 + 0.55 * slope_y + 0.2 * slope_x) / np.sqrt(1 + slope_x**2 + slope_y**2)
    return (0.3 + 0.87 * incidence.clip(0))[..., None]


def _draw_urchin(rng: Generator) -> Sprite:
    core = _RADIUS < 0.52
    spines = core.astype(np.uint8) * 255
    highlights = np.zeros((SPRITE_SIZE, SPRITE_SIZE), np.uint8)
    for angle in rng.uniform(0, 2 * np.pi, 260):
        direction = np.array([np.cos(angle), np.sin(angle)]) * SPRITE_SIZE / 2
        start, end = (
            (SPRITE_SIZE / 2 + direction * radius).astype(int).tolist()
            for radius in (rng.uniform(0.05, 0.4), rng.triangular(0.5, 0.7, 0.98))
        )
        cv2.line(spines, start, end, (255,), 2, cv2.LINE_AA)
        cv2.line(highlights, start, end, (int(rng.integers(160)),), 1, cv2.LINE_AA)
    tint = np.array([0.3, 0.16, 0.3]) * rng.uniform(0.6, 1.3, 3)
    color = 0.02 + (highlights / 255 * (0.9 - 0.6 * _Y))[..., None] * tint
    return Sprite(color, spines / 255, cv2.GaussianBlur(spines, (0, 0), 5) > 110)


def _draw_starfish(rng: Generator) -> Sprite:
    angle = _ANGLE + rng.uniform(0, 2 * np.pi) + rng.uniform(-0.3, 0.3) * _RADIUS**2
    phase = angle * 5 / (2 * np.pi)
    axis_distance = np.abs(phase % 1 - 0.5) * 2
    arm_radius = rng.uniform(0.8, 0.97, 5)[np.floor(phase).astype(int) % 5]
    disc_radius = rng.uniform(0.33, 0.46)
    mask = disc_radius + (arm_radius - disc_radius) * (1 - axis_distance) ** 1.7 > _RADIUS
    base_color, spot_color = rng.permutation([(0.95, 0.36, 0.12), (0.2, 0.27, 0.75)])
    spot_weight = (sample_noise(rng, mask.shape, 9) - 0.7).clip(0, 0.33)[..., None] * 3
    color = base_color + spot_weight * (spot_color - base_color)
    return _build_shaded_sprite(mask, color, sample_noise(rng, mask.shape, 4) * 0.5)


def _draw_sea_cucumber(rng: Generator) -> Sprite:
    position = np.linspace(-1, 1, 40)
    axis = (0.68 * position + 1j * rng.uniform(-0.3, 0.3) * (position**2 - 0.4)) * SPRITE_SIZE / 2
    axis = axis * np.exp(1j * rng.uniform(0, 2 * np.pi)) + SPRITE_SIZE / 2 * (1 + 1j)
    radii = rng.uniform(0.19, 0.26) * SPRITE_SIZE / 2 * (1 - 0.35 * position**2)
    body, papillae = np.zeros((2, SPRITE_SIZE, SPRITE_SIZE), np.uint8)
    for point, radius in zip(axis, radii, strict=True):
        cv2.circle(body, (int(point.real), int(point.imag)), int(radius), (1,), -1)
        papilla = point + radius * rng.uniform(0.3, 1) * np.exp(1j * rng.uniform(0, 2 * np.pi))
        cv2.circle(papillae, (int(papilla.real), int(papilla.imag)), 3, (1,), -1)
    bump_map = cv2.GaussianBlur(papillae.astype(np.float32), (0, 0), 1.5)
    base_color = np.array([0.36, 0.21, 0.11]) * rng.uniform(0.7, 1.3)
    color = base_color * (1 + 0.18 * sample_noise(rng, body.shape, 10) + 1.4 * bump_map)[..., None]
    return _build_shaded_sprite((body | papillae) > 0, color, 4 * bump_map)


def _build_shaded_sprite(mask: Array, color: Array, bump_map: Array) -> Sprite:
    edge_distance = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 5)
    height_map = cv2.GaussianBlur(4 * np.sqrt(edge_distance), (0, 0), 1.5) + bump_map
    return Sprite(color * compute_shading(height_map), mask.astype(float), mask)


SPRITE_FACTORIES: dict[str, Callable[[Generator], Sprite]] = {
    "urchin": _draw_urchin,
    "starfish": _draw_starfish,
    "sea cucumber": _draw_sea_cucumber,
}
"""For each class name, the function that draws a random sprite."""
