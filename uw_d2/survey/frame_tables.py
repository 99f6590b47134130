"""The top-level tables with rows for frames, detections, individuals, images and minutes."""

import csv
from collections.abc import Iterator
from itertools import chain

import numpy as np

from uw_d2.survey.columns import build_deployment_cells, get_attribute_column, iterate_frame_cells
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.manifest import Survey
from uw_d2.survey.measurements import ResultRow

_MAX_N_INTERVAL_SECONDS = 60


def find_context_columns(survey: Survey) -> list[str]:
    """Return the columns of ``iterate_frame_cells`` that ``survey`` has a source for."""
    has_value: dict[str, bool] = {}
    for deployment in survey.deployments:
        for cells in iterate_frame_cells(deployment):
            for name, value in cells.items():
                has_value[name] = has_value.get(name) or value is not None
    attribute_columns = set(map(get_attribute_column, survey.deployments[0].attributes))
    return [name for name in has_value if has_value[name] or name in attribute_columns]


def iterate_table_rows(deployment: Deployment, file_name: str) -> Iterator[ResultRow]:
    """Yield the rows of a ``TABLE_HEADERS`` file of ``deployment``, with each frame's cells."""
    numbers = map(str, deployment.index.frame_numbers.tolist())
    cells_by_frame = dict(zip(numbers, iterate_frame_cells(deployment), strict=True))
    with (deployment.directory / file_name).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file)
        header = next(rows)
        for cells in rows:
            row = dict(zip(header, cells, strict=True))
            yield row | cells_by_frame[row["frame"]]


def iterate_image_rows(survey: Survey, deployment: Deployment) -> Iterator[ResultRow]:
    """Yield the rows of ``images.csv``: one per image, with a column for each class."""
    result, index = deployment.result, deployment.index
    first_metrics = next(chain(result["counts"].values(), result["cover"].values()))
    scale_cells = {name: first_metrics[name] for name in ("scale", "scale_reason")}
    count_columns = [f"{name} count" for name in survey.instance_classes]
    cover_columns = [f"{name} cover_percent" for name in survey.semantic_classes]
    for image, number, counts, cover, frame_cells in zip(
        *(result.get("images", ()), index.frame_numbers.tolist()),
        *(index.counts.tolist(), index.cover.round(3).tolist(), iterate_frame_cells(deployment)),
        strict=False,
    ):
        yield (
            {"video": deployment.name, "frame": number, "image": image["image"]}
            | dict(zip((*count_columns, *cover_columns), (*counts, *cover), strict=True))
            | scale_cells
            | frame_cells
        )


def iterate_max_n_rows(survey: Survey, deployment: Deployment) -> Iterator[ResultRow]:
    """Yield the rows of ``max_n_over_time.csv``: one per minute with frames, and class."""
    if not (deployment.sample_rate and survey.instance_classes):
        return
    index, start = deployment.index, deployment.settings.start
    minutes, first_indices = np.unique(
        (index.times - start).round(3).clip(0) // _MAX_N_INTERVAL_SECONDS, return_index=True
    )
    maxima = np.maximum.reduceat(index.counts, first_indices)
    cumulative_maxima, cells = np.maximum.accumulate(maxima), build_deployment_cells(deployment)
    for row_index, minute in enumerate(minutes.tolist()):
        minute_start = round(start + minute * _MAX_N_INTERVAL_SECONDS, 3)
        minute_end = min(minute_start + _MAX_N_INTERVAL_SECONDS, deployment.result["end_s"])
        for class_index, name in enumerate(survey.instance_classes):
            yield {
                "video": deployment.name,
                "start_s": minute_start,
                "end_s": minute_end,
                "class": name,
                "max_n": int(maxima[row_index, class_index]),
                "cumulative_max_n": int(cumulative_maxima[row_index, class_index]),
            } | cells
