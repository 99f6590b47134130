"""Running the model on each input file that the journal lacks."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from uw_d2.errors import UserError
from uw_d2.inference.onnx_backend import OnnxNetwork
from uw_d2.media.frame_source import ImageSource, SourceFrame
from uw_d2.media.image_io import read_image_size, write_image
from uw_d2.media.visualizer import draw_prediction
from uw_d2.structures.types import ImageArray
from uw_d2.utils.progress import map_with_progress, track_progress
from uw_d2.workflows.predict.image_outputs import (
    AnyPrediction,
    compute_reduced_size,
    get_overlay_path,
    restore_prediction,
    write_frame_outputs,
)
from uw_d2.workflows.predict.job import PredictionJob, compute_fingerprint
from uw_d2.workflows.predict.journal import Journal, VideoState
from uw_d2.workflows.predict.records import ImageResult, InputFile

_MAX_THREAD_COUNT = 6
_MAX_CONCURRENT_PIXELS = 100_000_000
"""Bounds the memory of the images that are in progress together."""
_MAX_SMALL_PIXELS = _MAX_CONCURRENT_PIXELS // 2
_MAX_OVERLAY_PIXELS = 64_000_000


class JobRunner:
    """Processes the inputs of ``job``, and stores each result in ``journal`` after its files.

    Args:
        job: The model, inputs and options.
        journal: Has the results of earlier runs of ``job``.
        on_result: Called with each new result, on any thread.
    """

    def __init__(
        self,
        job: PredictionJob,
        journal: Journal,
        on_result: Callable[[InputFile, ImageResult], None],
    ) -> None:
        self._job, self._journal, self._on_result = job, journal, on_result
        # An ONNX Runtime session is thread-safe, but a PyTorch model need not be.
        is_thread_safe = isinstance(job.predictor.network, OnnxNetwork)
        self._inference_lock: AbstractContextManager[object] = (
            nullcontext() if is_thread_safe else threading.Lock()
        )

    def process_files(self, files: Sequence[InputFile]) -> dict[str, str]:
        """Process ``files``, and return the error message of each failed one, by name.

        Images run on several threads, which overlaps decoding, drawing and writing with inference.
        Large images, mosaics and videos run on this thread, where they can be interrupted.
        """
        pixel_counts = {file.name: _count_pixels(file) for file in files}
        small_files = [file for file in files if pixel_counts[file.name] <= _MAX_SMALL_PIXELS]
        large_files = [file for file in files if pixel_counts[file.name] > _MAX_SMALL_PIXELS]
        largest = max((pixel_counts[file.name] for file in small_files), default=1)
        thread_count = min(int(_MAX_CONCURRENT_PIXELS / largest), _MAX_THREAD_COUNT)
        messages = map_with_progress(self._process_file, small_files, "Predicting", thread_count)
        messages += map(self._process_file, track_progress(large_files, "Predicting"))
        pairs = zip([*small_files, *large_files], messages, strict=True)
        return {file.name: message for file, message in pairs if message}

    def _process_file(self, file: InputFile) -> str | None:
        """Return the message of a ``UserError``, so that it does not stop the other files."""
        try:
            if message := file.scale.undecided.get(file.path):
                raise UserError(message)
            if self._job.output_format == "geojson" and file.kind != "mosaic":
                raise UserError(
                    "has no geotransform, which --format geojson needs. Expected a GeoTIFF, such "
                    "as an orthomosaic or the output of `gdalwarp`."
                )
            fingerprint = compute_fingerprint(file)
            if file.kind == "video":
                self._process_video(file, fingerprint)
            elif file.kind == "mosaic":
                from uw_d2.workflows.predict.mosaics import predict_mosaic

                self._store_result(file, fingerprint, predict_mosaic(self._job, file))
            else:
                self._process_image(file, fingerprint)
        except UserError as error:
            return str(error) if str(file.path) in str(error) else f"{file.path}: {error}"
        return None

    def _process_image(self, file: InputFile, fingerprint: str) -> None:
        frame = ImageSource([file.path]).read_frame(0)
        prediction = self._predict_frame(file, frame, frame.load_image())
        rgb = frame.load_image(compute_reduced_size(frame.size, _MAX_OVERLAY_PIXELS))
        write_image(get_overlay_path(self._job, file), draw_prediction(rgb, prediction))
        result = write_frame_outputs(self._job, file, frame, prediction)
        self._store_result(file, fingerprint, result)

    def _process_video(self, file: InputFile, fingerprint: str) -> None:
        """An MP4 file cannot be continued, so a resumed overlay redraws the stored predictions."""
        from uw_d2.media.video_source import VideoSource

        job, journal = self._job, self._journal
        source = VideoSource([file.path], job.sample_rate)

        def process_frame(frame: SourceFrame) -> ImageArray:
            rgb = frame.load_image()
            if result := journal.get_result(file.name, frame.number):
                return draw_prediction(rgb, restore_prediction(job, file, result))
            prediction = self._predict_frame(file, frame, rgb)
            self._store_result(file, fingerprint, write_frame_outputs(job, file, frame, prediction))
            return draw_prediction(rgb, prediction)

        journal.set_video_state(file.name, VideoState(source.rate))
        source.rewrite_video(get_overlay_path(job, file), process_frame)
        journal.set_video_state(file.name, VideoState(source.rate, source.coverage))

    def _predict_frame(self, file: InputFile, frame: SourceFrame, rgb: ImageArray) -> AnyPrediction:
        predictor, mask = self._job.predictor.with_scale(file.scale.value), frame.load_valid_mask()
        with self._inference_lock:
            return predictor(rgb, mask)

    def _store_result(self, file: InputFile, fingerprint: str, result: ImageResult) -> None:
        self._journal.add_result(file.name, fingerprint, result)
        self._on_result(file, result)


def _count_pixels(file: InputFile) -> float:
    if file.kind != "image":
        return math.inf
    with suppress(UserError):  # The error is reported when the file is processed.
        return max(math.prod(read_image_size(file.path)), 1)
    return 1
