"""The enhancer registry, and the parser of chains such as ``white_balance+clahe(clip_limit=3)``."""

import ast
import inspect
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from uw_d2.enhance.aod import WEIGHTS_FILE, aod, dehaze
from uw_d2.enhance.clahe import clahe
from uw_d2.enhance.color_correction import (
    clear,
    gray_world,
    lab_median,
    red_compensation,
    white_balance,
)
from uw_d2.enhance.fusion import fusion, lab_gamma
from uw_d2.enhance.histogram_stretch import icm, rghs, stretch, ucm
from uw_d2.enhance.parameter_ranges import get_step_parameters, require_valid_parameter
from uw_d2.enhance.retinex import guided_retinex, msrcr
from uw_d2.enhance.temporal_smoothing import TemporalSmoother
from uw_d2.errors import UserError
from uw_d2.media.image_file import MAX_PIXELS
from uw_d2.media.image_io import require_rgb
from uw_d2.structures.types import ImageArray
from uw_d2.utils.file_io import hash_bytes

type Step = Callable[..., ImageArray]

DEFAULT_METHOD = "clear"


def none(rgb: ImageArray) -> ImageArray:
    """Return a copy of ``rgb``."""
    return rgb.copy()


_METHODS: dict[str, tuple[Step, ...]] = {
    "clear": (clear,),
    "wac": (white_balance, dehaze, clahe),
    "lac": (lab_median, dehaze, clahe),
    "uie": (red_compensation, gray_world, fusion),
    **{
        step.__name__: (step,)
        for step in (
            *(msrcr, icm, rghs, ucm, gray_world, white_balance, lab_median, red_compensation),
            *(aod, dehaze, clahe, stretch, lab_gamma, guided_retinex, fusion, none),
        )
    },
}
_MAX_PIXEL_COUNTS: dict[Step, int] = {
    guided_retinex: 175_000_000,
    fusion: 125_000_000,
    msrcr: 75_000_000,
}
"""For the steps that would need over 4 GB at ``MAX_PIXELS``."""


def enhance(rgb: ImageArray, method: str = DEFAULT_METHOD, **parameters: Any) -> ImageArray:
    """Enhance one image.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image. It is not modified.
        method: A name from ``get_method_names()``, or a chain of names with optional parameters,
            such as ``"gray_world+clahe(tiles=4)"``. Names are case-insensitive.
        **parameters: Each is passed to every step that has a parameter of that name, and
            overrides a value in ``method``.

    Returns:
        A new uint8 ``(H, W, 3)`` RGB image.

    Raises:
        UserError: If ``rgb``, ``method`` or a parameter is invalid, or if a registered step
            returns another shape or dtype.
    """
    require_rgb(rgb)
    for step in parse_enhancer(method, **parameters):
        # Kernels are compiled for writable C-contiguous arrays, which the input may not be.
        result = step(np.require(rgb, requirements=["C", "W"]))
        if not isinstance(result, np.ndarray) or (result.shape, result.dtype) != (
            rgb.shape,
            rgb.dtype,
        ):
            actual = (
                f"a {result.dtype} array of shape {result.shape}"
                if isinstance(result, np.ndarray)
                else type(result).__name__
            )
            raise UserError(
                f"{step.func.__name__} must return a uint8 array of shape {rgb.shape}, "
                f"but returned {actual}."
            )
        rgb = result
    return rgb


class VideoEnhancer:
    """Enhances the frames of one video without flicker. Create one instance per video.

    Color statistics are exponential moving averages over time, and are reset at a scene cut.

    Args:
        method: An enhancer name or chain, as for ``enhance``.
        smoothing: The time constant of the moving averages, in seconds; 0 disables smoothing.
        **parameters: Parameters of the steps, as for ``enhance``.

    Raises:
        UserError: If ``method`` or a parameter is invalid, or ``smoothing`` is negative or not
            finite.
    """

    def __init__(
        self, method: str = DEFAULT_METHOD, smoothing: float = 1.0, **parameters: Any
    ) -> None:
        if not 0 <= smoothing < math.inf:
            raise UserError(
                f"smoothing is {smoothing:g} seconds, but must be finite and 0 or more."
            )
        parse_enhancer(method, **parameters)
        self._enhance_frame = lambda rgb: enhance(rgb, method, **parameters)
        self._smoother = TemporalSmoother(smoothing)

    def __call__(self, rgb: ImageArray, time: float) -> ImageArray:
        """Enhance the next frame.

        Args:
            rgb: uint8 ``(H, W, 3)`` RGB frame. Frames must be passed in order.
            time: The frame's timestamp, in seconds.

        Returns:
            A new uint8 ``(H, W, 3)`` RGB image.

        Raises:
            UserError: If ``rgb`` is not a uint8 RGB image.
        """
        require_rgb(rgb)
        with self._smoother.enter_frame(rgb, time):
            return self._enhance_frame(rgb)


def parse_enhancer(method: str, **parameters: Any) -> list[partial[ImageArray]]:
    """Return the steps of ``method`` with ``parameters`` bound, both as for ``enhance``.

    Raises:
        UserError: If ``method`` or a parameter is invalid.
    """
    steps = []
    for name, inline_parameters in _parse_chain(method):
        if name not in _METHODS:
            raise UserError(f"Unknown enhancer {name!r}. Choose from {', '.join(_METHODS)}.")
        steps += _bind_parameters(name, list(map(partial, _METHODS[name])), inline_parameters)
    return _bind_parameters(method, steps, parameters)


def get_max_pixel_count(methods: Iterable[str]) -> int:
    """Return the pixel count of the largest image that each of ``methods`` enhances in 4 GB.

    Raises:
        UserError: If a method is invalid.
    """
    steps = [step.func for method in methods for step in parse_enhancer(method)]
    return min((_MAX_PIXEL_COUNTS.get(step, MAX_PIXELS) for step in steps), default=MAX_PIXELS)


@cache
def hash_enhancer(method: str) -> str:
    """Return a cache key that changes with ``method``, its source code or its weights."""
    paths = {*Path(__file__).parent.rglob("*.py"), WEIGHTS_FILE}
    functions = [step.func for step in parse_enhancer(method) if inspect.isfunction(step.func)]
    paths |= {Path(step.__code__.co_filename) for step in functions}
    if not all(path.is_file() for path in paths):
        # Changes to interactively defined code cannot be detected, so no other process may reuse
        # its results.
        return secrets.token_hex(12)
    return hash_bytes(method.encode() + b"".join(sorted(path.read_bytes() for path in paths)))


def get_method_names() -> list[str]:
    """Return the names of all enhancers: the built-in ones, then those of ``register_method``."""
    return list(_METHODS)


def register_method[S: Step](step: S) -> S:
    """Register a function as an enhancer, under its name in lowercase. Use it as a decorator.

    Args:
        step: Takes a uint8 ``(H, W, 3)`` RGB image and returns a new one of the same shape and
            dtype. Its further parameters, which must have defaults, are the enhancer's parameters.

    Returns:
        ``step``, unchanged.

    Raises:
        UserError: If an enhancer of that name is already registered.

    Examples:
        ```python
        @register_method
        def darken(rgb, divisor=2):
            return rgb // divisor

        enhance(rgb, "gray_world+darken(divisor=3)")
        ```
    """
    name = step.__name__.lower()
    if name in _METHODS:
        raise UserError(f"An enhancer named {name!r} is already registered. Rename the function.")
    _METHODS[name] = (step,)
    return step


def _bind_parameters(
    name: str, steps: list[partial[ImageArray]], parameters: dict[str, Any]
) -> list[partial[ImageArray]]:
    declared_parameters = {
        key: parameter
        for step in steps
        for key, parameter in get_step_parameters(step.func).items()
    }
    for key, value in parameters.items():
        if key not in declared_parameters:
            raise UserError(
                f"{name} has no parameter {key!r}. "
                f"Its parameters: {', '.join(declared_parameters) or 'none'}."
            )
        require_valid_parameter(declared_parameters[key], value)
    return [
        partial(
            step,
            **{key: parameters[key] for key in parameters.keys() & get_step_parameters(step.func)},
        )
        for step in steps
    ]


def _parse_chain(method: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and parameters of each term of ``method``, which is parsed but never run."""
    try:
        return list(_iterate_chain(ast.parse(method.strip(), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UserError(
            f"{method!r} is not an enhancer. Expected a name, or a chain such as "
            "white_balance+clahe(clip_limit=3)."
        ) from None


def _iterate_chain(node: ast.expr) -> Iterator[tuple[str, dict[str, Any]]]:
    match node:
        case ast.BinOp(left, ast.Add(), right):
            yield from (*_iterate_chain(left), *_iterate_chain(right))
        case ast.Name(name):
            yield name.lower(), {}
        case ast.Constant(None):
            yield "none", {}
        case ast.Call(ast.Name(name), [], keywords):
            yield (
                name.lower(),
                {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords},
            )
        case _:
            raise ValueError
