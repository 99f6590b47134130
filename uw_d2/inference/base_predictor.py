"""The base class of predictors: resizing or tiling, enhancement, and batching."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache, partial
from itertools import batched, starmap
from typing import Any, Self

from numpy.typing import NDArray

from uw_d2.checkpoint.metadata import ModelMetadata
from uw_d2.enhance.registry import enhance, parse_enhancer
from uw_d2.inference.image_region import ImageRegion
from uw_d2.inference.scale_selection import (
    get_training_scale,
    require_single_frame,
    validate_scale,
)
from uw_d2.inference.tiling import Tile, build_tiles
from uw_d2.media.resize import compute_input_size
from uw_d2.structures.types import ImageArray, Size
from uw_d2.structures.windowed_array import WindowedArray
from uw_d2.utils.cpu import get_cpu_count

type NetworkOutputs = Sequence[NDArray[Any]]
type Network = Callable[..., NetworkOutputs]
"""Maps the ONNX inputs to the ONNX outputs, in any runtime. It may also have ``run_batch``
and ``device``."""
type TileRunner = Callable[[Tile], NetworkOutputs]

_MAX_BATCH_PIXELS = 8_000_000
_MAX_REGION_MAGNIFICATION = 2
"""Limits the upsampling of a small valid region, relative to the full image or to training."""


class BasePredictor[PredictionT]:
    """Resizes or tiles an image, enhances it as in training, and runs a network on it.

    Predictors are immutable: their attributes are read-only, and ``with_scale`` returns a copy.

    Args:
        network: The model, in PyTorch or ONNX Runtime.
        metadata: The model's config, classes and calibrated thresholds.
        scale: Input pixels per image pixel, from 0 to 4. An image that then exceeds the network's
            input size is tiled. With 0, an image is resized as in training and never tiled. By
            default, an image with the size of a training image or of a camera's image gets 0, and
            any other raises ``UserError``.

    Raises:
        UserError: ``scale`` is out of range, or the model's enhancer is not registered.
    """

    def __init__(
        self, network: Network, metadata: ModelMetadata, scale: float | None = None
    ) -> None:
        validate_scale(scale)
        self._network, self._metadata, self._scale = network, metadata, scale
        self._classes = tuple(metadata.classes)
        config = metadata.config["INPUT"]
        self._min_size, self._max_size = config["MIN_SIZE_TEST"], config["MAX_SIZE_TEST"]
        self._enhancer = config["ENHANCER"]
        parse_enhancer(self._enhancer)

    @property
    def network(self) -> Network:
        """The model, without preprocessing or postprocessing."""
        return self._network

    @property
    def device(self) -> str:
        """Where the network runs: ``"cpu"``, or a CUDA device such as ``"cuda:0"``."""
        return str(getattr(self._network, "device", "cpu"))

    @property
    def metadata(self) -> ModelMetadata:
        """The model's config, classes and calibrated thresholds."""
        return self._metadata

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in index order."""
        return self._classes

    @property
    def scale(self) -> float | None:
        """Input pixels per image pixel; 0 never tiles, and ``None`` checks the size first."""
        return self._scale

    def with_scale(self, scale: float | None) -> Self:
        """Return a copy that predicts at another scale.

        Args:
            scale: Input pixels per image pixel, from 0 to 4; 0 never tiles, and ``None`` is 0 for
                images with the size of a single photo, and rejects others.

        Returns:
            A predictor that shares this one's network.

        Raises:
            UserError: ``scale`` is out of range.
        """
        validate_scale(scale)
        predictor = copy(self)
        predictor._scale = scale
        return predictor

    def __call__(self, rgb: WindowedArray, valid_mask: WindowedArray | None = None) -> PredictionT:
        """Run the model on one image.

        Args:
            rgb: A uint8 ``(H, W, 3)`` RGB image of any size. Any object with a ``shape`` whose
                ``[top:bottom, left:right]`` returns such an array is read one window at a time.
            valid_mask: A boolean ``(H, W)`` array, or such an object, that is false for pixels
                without data. They do not reach the network, and are in no mask and no cover.

        Returns:
            The prediction, in the pixel coordinates of ``rgb``.

        Raises:
            UserError: An argument has another dtype or shape, or the image may be a mosaic and the
                predictor has no ``scale``.
        """
        region = ImageRegion.from_image(rgb, valid_mask)
        return self._predict_region(region, partial(self._run_tile, region))

    def predict_batch(
        self,
        images: Iterable[ImageArray],
        valid_masks: Iterable[WindowedArray | None] | None = None,
    ) -> list[PredictionT]:
        """Run the model on several images, with the same results as one call for each.

        A checkpoint runs images of equal input size as one batch, which is several times as fast
        on a GPU.

        Args:
            images: uint8 ``(H, W, 3)`` RGB images, whose sizes may differ.
            valid_masks: The ``valid_mask`` of each image, or ``None``.

        Returns:
            One prediction per image, in order.

        Raises:
            UserError: As for a call with one image.
        """
        images = list(images)
        masks = [None] * len(images) if valid_masks is None else valid_masks
        regions = list(starmap(ImageRegion.from_image, zip(images, masks, strict=True)))
        groups = defaultdict(list)
        for index, region in enumerate(regions):
            if len(tiles := self._get_tiles(region)) == 1:
                groups[tiles[0].input_size].append((index, tiles[0]))
        outputs: dict[tuple[int, Tile], NetworkOutputs] = {}
        for (height, width), group in groups.items():
            for keys in batched(group, max(_MAX_BATCH_PIXELS // (height * width), 1), strict=False):
                inputs = self._preprocess_batch([(regions[index], tile) for index, tile in keys])
                outputs.update(zip(keys, self._run_network(inputs), strict=True))

        def build_prediction(index: int, region: ImageRegion) -> PredictionT:
            return self._predict_region(
                region, lambda tile: outputs.get((index, tile)) or self._run_tile(region, tile)
            )

        return list(starmap(build_prediction, enumerate(regions)))

    def get_input_size(self, size: Size) -> Size:
        """Return the size that an image is resized to when it is not tiled.

        Args:
            size: ``(height, width)`` of the image, in pixels.

        Returns:
            ``(height, width)`` of the network input, in pixels.
        """
        return compute_input_size(size, self._min_size, self._max_size)

    def _predict_region(self, region: ImageRegion, run_tile: TileRunner) -> PredictionT:
        raise NotImplementedError

    def _run_network(self, inputs: Sequence[ImageArray], *parameters: Any) -> list[NetworkOutputs]:
        if hasattr(self.network, "run_batch"):
            return list(self.network.run_batch(inputs, *parameters))
        return [self.network(image, *parameters) for image in inputs]

    def _get_tiles(self, region: ImageRegion) -> list[Tile]:
        """Return the tiles that cover ``region``, in its coordinates. An empty one has none."""
        if self.scale is None:
            require_single_frame(self.metadata, region.image_size)
        height, width = size = region.size
        if not height:
            return []
        if self.scale:
            return build_tiles(size, self.scale, self._max_size)
        image_scale = max(self.get_input_size(region.image_size)) / max(region.image_size)
        max_scale = _MAX_REGION_MAGNIFICATION * max(image_scale, get_training_scale(self.metadata))
        input_size = self.get_input_size(size)
        if max(input_size) > max_scale * max(size):
            input_size = math.ceil(max_scale * height), math.ceil(max_scale * width)
        return [Tile(0, 0, width, height, input_size, (0, 0, width, height))]

    def _run_tile(self, region: ImageRegion, tile: Tile) -> NetworkOutputs:
        return self._run_network([self._preprocess_tile(region, tile)])[0]

    def _preprocess_tile(self, region: ImageRegion, tile: Tile) -> ImageArray:
        return enhance(region.read_tile(tile), self._enhancer)

    def _preprocess_batch(self, tiles: Sequence[tuple[ImageRegion, Tile]]) -> list[ImageArray]:
        return list(
            _get_thread_pool(os.getpid()).map(self._preprocess_tile, *zip(*tiles, strict=True))
        )


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per ``process_id``, because threads do not survive a fork."""
    return ThreadPoolExecutor(get_cpu_count())
