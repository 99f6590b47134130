"""A VIAME CSV file for each video and each image directory, as DIVE has a dataset for each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path

from uw_d2.annotations.formats.viame import build_viame_row, format_timestamp, open_viame
from uw_d2.annotations.formats.viame_media import write_media_reference
from uw_d2.utils.paths import sort_naturally
from uw_d2.workflows.predict.job import PredictionJob
from uw_d2.workflows.predict.journal import Journal
from uw_d2.workflows.predict.records import InputFile


def get_viame_writers(job: PredictionJob, journal: Journal) -> dict[Path, Callable[[Path], None]]:
    """Return a function that writes each CSV file of ``job``, by the file's relative name."""
    datasets: defaultdict[Path, list[InputFile]] = defaultdict(list)
    files_by_path = {file.path: file for file in job.files}
    for file in map(files_by_path.__getitem__, sort_naturally(files_by_path)):
        stem = file.unique_name.name if file.kind == "video" else "photos"
        datasets["viame" / file.unique_name.with_name(f"{stem}.csv")].append(file)
    return {
        name: partial(_write_dataset, files, job.predictor.classes, journal)
        for name, files in datasets.items()
        if any(file.name in journal.fingerprints for file in files)
    }


def _write_dataset(
    files: Sequence[InputFile], classes: Sequence[str], journal: Journal, path: Path
) -> None:
    """DIVE numbers every image of a directory, so one without a result keeps its index."""
    video, track_ids = journal.videos.get(files[0].name), count(1)
    write_media_reference(path, [file.path for file in files])
    with open_viame(path, video.sample_rate if video else None) as write_rows:
        for index, file in enumerate(files):
            for result in journal.iterate_results(file.name):
                frame_id = file.path.name, index
                if result.time is not None and result.frame_number is not None:
                    frame_id = format_timestamp(result.time), result.frame_number
                for annotation, polygons in zip(result.annotations, result.polygons, strict=True):
                    x, y, width, height = annotation["bbox"]
                    label, score = classes[annotation["category_id"] - 1], annotation["score"]
                    box, track_id = (x, y, x + width, y + height), next(track_ids)
                    write_rows([build_viame_row(track_id, *frame_id, label, score, box, polygons)])
