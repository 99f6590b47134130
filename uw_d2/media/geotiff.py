"""Reading and writing GeoTIFFs in windows. Importing this module needs the ``geo`` extra."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from uw_d2.errors import UserError
from uw_d2.media.bit_depth import find_directory_bit_depth
from uw_d2.media.georeference import Georeference
from uw_d2.media.visualizer import get_class_color
from uw_d2.structures.types import IGNORE_INDEX, ImageArray, PixelBox, Size
from uw_d2.utils.file_io import atomic_path

MAX_MOSAIC_PIXELS = 100_000_000_000
_MAX_EDGE_LENGTH = 1_000_000
_RGB_BANDS = ColorInterp.red, ColorInterp.green, ColorInterp.blue
_BIT_DEPTHS = 8, 10, 12, 14, 16
_BLOCK_SIZE = 2048
_MIN_CACHE_BYTES, _MAX_CACHE_BYTES = 2**26, 2**30
_CLASS_MAP_PROFILE = {
    "driver": "GTiff",
    "count": 1,
    "dtype": "uint8",
    "nodata": IGNORE_INDEX,
    "photometric": "palette",
    "tiled": True,
    "compress": "deflate",
    "bigtiff": "if_safer",
}


@dataclass(frozen=True)
class _LazyArray:
    """A ``WindowedArray`` of ``shape``, whose slices come from ``read_window``."""

    shape: tuple[int, ...]
    read_window: Callable[[Window], NDArray[Any]]

    def __getitem__(self, slices: tuple[slice, slice]) -> NDArray[Any]:
        return self.read_window(Window.from_slices(*slices, *self.shape[:2]))


class Mosaic:
    """An open GeoTIFF ``dataset`` with gray, palette or RGB pixels of 8 or 16 bits.

    Attributes:
        size: The height and width.
        georeference: The transform and the CRS.
        rgb: A uint8 ``(H, W, 3)`` ``WindowedArray``.
        valid_mask: A bool ``(H, W)`` one that is false for alpha 0 and for no-data values, or
            ``None`` if the file declares neither.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.size: Size = dataset.shape
        if self.size[0] * self.size[1] > MAX_MOSAIC_PIXELS or max(self.size) > _MAX_EDGE_LENGTH:
            raise UserError(
                f"exceeds {MAX_MOSAIC_PIXELS // 10**9} gigapixels or an edge length of "
                f"{_MAX_EDGE_LENGTH:,} pixels. Split it into tiles."
            )
        if dataset.dtypes[0] not in ("uint8", "uint16"):
            raise UserError(
                f"has {dataset.dtypes[0]} pixels, expected uint8 or uint16. Convert it, for "
                "example with `gdal_translate -ot Byte -scale`."
            )
        self.georeference = Georeference(dataset.transform, dataset.crs)
        roles = dataset.colorinterp
        self._alpha_band = roles.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in roles else 0
        self._color_bands = _select_color_bands(roles)
        has_mask = self._alpha_band or [MaskFlags.all_valid] not in dataset.mask_flag_enums
        self.valid_mask = _LazyArray(self.size, self._read_valid_mask) if has_mask else None
        self._lookup_table = self._build_lookup_table()
        self.rgb = _LazyArray((*self.size, 3), self.read_image)

    def read_image(self, window: Window | None = None, size: Size | None = None) -> ImageArray:
        """Return ``window`` or the full raster as uint8 RGB, optionally downscaled to ``size``."""
        is_palette = self._dataset.colorinterp[0] == ColorInterp.palette
        bands = self._dataset.read(
            self._color_bands,
            window=window,
            out_shape=size and (len(self._color_bands), *size),
            resampling=Resampling.nearest if is_palette else Resampling.average,
        )
        if self._lookup_table is not None:
            bands = self._lookup_table[bands]
        if is_palette:
            return np.asarray(bands[0])
        return np.dstack([*bands] * (3 // len(bands)))

    def iterate_blocks(self) -> Iterator[PixelBox]:
        """Yield XYXY boxes of at most 4 megapixels that partition the raster, row by row."""
        height, width = self.size
        for top in range(0, height, _BLOCK_SIZE):
            for left in range(0, width, _BLOCK_SIZE):
                yield left, top, min(left + _BLOCK_SIZE, width), min(top + _BLOCK_SIZE, height)

    def _read_valid_mask(self, window: Window) -> NDArray[np.bool_]:
        # A pixel is no-data only if all bands are: the red of deep water is often 0.
        is_valid = self._dataset.read_masks(self._color_bands, window=window).any(0)
        if self._alpha_band:  # GDAL ignores alpha if a no-data value or a fifth band is present.
            is_valid &= self._dataset.read(self._alpha_band, window=window) > 0
        return np.asarray(is_valid)

    def _build_lookup_table(self) -> ImageArray | None:
        """Return the map from stored values to 8-bit values or palette colors, if one is needed."""
        dataset = self._dataset
        if dataset.colorinterp[0] == ColorInterp.palette:
            return np.array([color[:3] for color in dataset.colormap(1).values()], np.uint8)
        if dataset.dtypes[0] == "uint8":
            return None
        # Cameras store 10 to 14 bits in 16-bit files, and rarely declare it.
        max_value = 0
        for box in self.iterate_blocks():
            window = _convert_to_window(box)
            bands = dataset.read(self._color_bands, window=window)
            is_valid = self._read_valid_mask(window) if self.valid_mask else True
            max_value = max(max_value, int(bands.max(initial=0, where=is_valid)))
        bit_depth = next(depth for depth in _BIT_DEPTHS if max_value < 2**depth)
        with suppress(UserError):  # A mosaic that Pillow cannot open has a set to itself.
            bit_depth = max(bit_depth, find_directory_bit_depth(Path(dataset.name)))
        return (np.arange(2**16) >> (bit_depth - 8)).clip(0, 255).astype(np.uint8)


def read_georeference(path: Path) -> Georeference | None:
    """Return the georeference from the tags or the sidecar files of a readable TIFF, if any."""
    with suppress(RasterioError), _open_tiff(path) as dataset:
        if not dataset.transform.is_identity:
            return Georeference(dataset.transform, dataset.crs)
    return None


@contextmanager
def open_mosaic(path: Path) -> Iterator[Mosaic]:
    """Open the GeoTIFF at ``path``, and bound GDAL's block cache while it is open.

    Pixels are read lazily, so read errors in the block also become a ``UserError``.
    """
    try:
        with _open_tiff(path) as dataset, rasterio.Env(GDAL_CACHEMAX=_get_cache_size(dataset)):
            yield Mosaic(dataset)
    except RasterioError as error:
        raise UserError(f"cannot be read as a GeoTIFF ({error.__cause__ or error}).") from None


@contextmanager
def create_class_map(
    path: Path, mosaic: Mosaic, classes: Sequence[str]
) -> Iterator[Callable[[PixelBox, ImageArray], None]]:
    """Atomically write a GeoTIFF of class indices on the grid of ``mosaic``.

    Args:
        path: The output file. It has a palette, and the tag ``CLASS_<index>`` for each name.
        mosaic: Gives the size and the georeference.
        classes: The class names, in index order.

    Yields:
        A function that writes uint8 indices into an XYXY box. All other pixels are no-data.
    """
    (height, width), georeference = mosaic.size, mosaic.georeference
    profile = {"height": height, "width": width, **vars(georeference), **_CLASS_MAP_PROFILE}
    with (
        atomic_path(path) as temporary_path,
        rasterio.open(temporary_path, "w", **profile) as dataset,
    ):
        dataset.write_colormap(1, {index: get_class_color(index) for index in range(len(classes))})
        dataset.update_tags(1, **{f"CLASS_{index}": name for index, name in enumerate(classes)})

        def write_indices(box: PixelBox, indices: ImageArray) -> None:
            try:
                dataset.write(indices, 1, window=_convert_to_window(box))
            except RasterioError as error:  # `open_mosaic` would report it as a read error.
                raise OSError(f"{path}: cannot be written ({error.__cause__ or error}).") from None

        yield write_indices


def read_class_map(path: Path, size: Size) -> ImageArray:
    """Return the class map at ``path``, resized to ``size`` by nearest neighbor."""
    with _open_tiff(path) as dataset:
        return np.asarray(dataset.read(1, out_shape=size))


def _open_tiff(path: Path) -> Any:
    # With any driver, a VRT file with this suffix could make GDAL open other files and URLs.
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        return rasterio.open(path.absolute(), driver="GTiff")


def _select_color_bands(roles: Sequence[ColorInterp]) -> list[int]:
    """Return the one-based indices of the red, green and blue bands, or of the only color band."""
    if all(role in roles for role in _RGB_BANDS):
        return [roles.index(role) + 1 for role in _RGB_BANDS]
    bands = [index for index, role in enumerate(roles, 1) if role != ColorInterp.alpha]
    if len(bands) not in (1, 3):
        raise UserError(
            f"has {len(bands)} bands, and does not declare which are red, green and blue. Select "
            "them, for example with `gdal_translate -b 1 -b 2 -b 3`."
        )
    return bands


def _get_cache_size(dataset: Any) -> int:
    """A file in strips needs a row of tiles in the cache, or each tile would decode it again."""
    is_striped = dataset.block_shapes[0][1] == dataset.width
    row_bytes = dataset.width * (dataset.count + 1) * np.dtype(dataset.dtypes[0]).itemsize
    return int(min(_MIN_CACHE_BYTES + is_striped * _BLOCK_SIZE * row_bytes, _MAX_CACHE_BYTES))


def _convert_to_window(box: PixelBox) -> Window:
    return Window(box[0], box[1], box[2] - box[0], box[3] - box[1])
