"""The second phase of a survey: every top-level table and the report, from its directory alone."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from pathlib import Path

import numpy as np

from uw_d2.errors import UserError, format_count
from uw_d2.survey.audit import update_audit
from uw_d2.survey.columns import get_attribute_column
from uw_d2.survey.darwin_core import write_darwin_core
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.frame_tables import (
    find_context_columns,
    iterate_image_rows,
    iterate_max_n_rows,
    iterate_table_rows,
)
from uw_d2.survey.geojson_points import write_points
from uw_d2.survey.manifest import MANIFEST_FILE, Survey, open_survey
from uw_d2.survey.measurements import TABLE_HEADERS, ResultRow
from uw_d2.survey.report import write_report
from uw_d2.survey.summary import SurveyTables, build_mean_rows, build_summary_rows
from uw_d2.survey.verified_results import VerifiedResults
from uw_d2.survey.verified_viame import write_verified_viame
from uw_d2.utils.tables import open_table

_BATCH_ROW_COUNT = 1000


def write_results(directory: Path | str, audit_frame_count: int | None = None) -> SurveyTables:
    """Write the tables and the report of the survey in ``directory``, without a model or tracker.

    They are derived from the model's stored output, and from what people have verified.

    Args:
        directory: The survey's directory.
        audit_frame_count: Draw or enlarge the audit to this many frames.

    Raises:
        UserError: ``directory`` has no manifest, or a file with verified values is invalid.
    """
    survey = open_survey(directory)
    if not survey.has_manifest:
        raise UserError(
            f"{directory} has no {MANIFEST_FILE}, which the tables need. Repeat the survey command."
        )
    audit = update_audit(survey, audit_frame_count)
    verified = VerifiedResults(survey, audit)
    tables = SurveyTables(build_summary_rows(survey, verified), audit.compute_estimates())
    if (first_deployment := survey.deployments[0]).site:
        attribute_columns = list(map(get_attribute_column, first_deployment.attributes))
        tables.site_rows = build_mean_rows(tables.summary_rows, ["site"], attribute_columns)
    if survey.group_by:
        tables.group_rows = build_mean_rows(tables.summary_rows, survey.group_by)
    write_rows(survey.directory / "summary.csv", tables.summary_rows)
    write_rows(survey.directory / "site_means.csv", tables.site_rows)
    write_rows(survey.directory / "group_means.csv", tables.group_rows)
    write_rows(survey.directory / "estimates.csv", (item.build_row() for item in tables.estimates))
    _write_frame_tables(survey, verified)
    tables.warnings = write_darwin_core(survey, tables.summary_rows)
    if audit.unused_frame_count:
        frames = format_count(audit.unused_frame_count, "verified frame")
        tables.warnings.append(
            f"The estimates omit {frames} of an earlier sample, from other footage or --rate."
        )
    write_report(survey, tables, verified)
    for deployment in survey.deployments:
        write_verified_viame(deployment, verified.get_verification(deployment))
    return tables


def write_rows(path: Path, rows: Iterable[ResultRow], columns: Sequence[str] = ()) -> None:
    """Write ``rows`` to the CSV file ``path``, or delete it if there are no rows and no columns.

    Args:
        path: The file.
        rows: Cells by column name.
        columns: The header. By default, the keys of the first row.
    """
    rows = iter(rows)
    first_row = next(rows, None)
    if not (columns := columns or list(first_row or ())):
        path.unlink(missing_ok=True)
        return
    with open_table(path) as append_rows:
        append_rows([columns])
        for batch in batched(
            chain(filter(None, [first_row]), rows), _BATCH_ROW_COUNT, strict=False
        ):
            append_rows(list(map(row.get, columns)) for row in batch)


def _write_frame_tables(survey: Survey, verified: VerifiedResults) -> None:
    directory, deployments = survey.directory, survey.deployments
    context_columns = find_context_columns(survey)

    def iterate_rows(file_name: str, selected: Sequence[Deployment]) -> Iterator[ResultRow]:
        for item in selected:
            yield from verified.extend_rows(item, file_name, iterate_table_rows(item, file_name))

    for file_name, header in TABLE_HEADERS.items():
        columns = [*header, *verified.get_table_columns(file_name), *context_columns]
        write_rows(directory / file_name, iterate_rows(file_name, deployments), columns)
    rows = chain.from_iterable(iterate_max_n_rows(survey, item) for item in deployments)
    write_rows(directory / "max_n_over_time.csv", rows)
    image_rows = [row for item in deployments for row in iterate_image_rows(survey, item)]
    image_columns = list(dict.fromkeys(chain.from_iterable(image_rows)))
    write_rows(directory / "images.csv", image_rows, image_columns)

    located = [item for item in deployments if not np.isnan(item.positions[:, 0]).all()]
    for stem in ("detections", "individuals"):
        if located and survey.instance_classes:
            write_points(directory / f"{stem}.geojson", iterate_rows(f"{stem}.csv", located))
        else:
            (directory / f"{stem}.geojson").unlink(missing_ok=True)
