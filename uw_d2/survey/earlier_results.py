"""Keeping the results of footage that a later command with the same output directory omits."""

import shutil
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from uw_d2.errors import UserError
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.sources import SurveySource
from uw_d2.utils.logger import log_info

_EARLIER_DIRECTORY = "earlier"


def require_no_name_collision(
    previous_deployments: Iterable[Deployment], sources: Sequence[SurveySource]
) -> None:
    """Raise ``UserError`` if one of ``sources`` has the name of other footage from another path."""
    file_hashes = {file_hash for source in sources for file_hash in source.file_hashes}
    paths = {source.name: source.files[0] for source in sources}
    for deployment in previous_deployments:
        path = paths.get(deployment.name)
        is_omitted = deployment.files and file_hashes.isdisjoint(deployment.file_hashes)
        if path and is_omitted and path.parent != deployment.files[0].parent:
            raise UserError(
                f"{deployment.survey_directory} has results for {deployment.name} from "
                f"{deployment.files[0]}, and {path} is other footage with that name. Give both as "
                "inputs, which does not repeat the first, or choose another directory with -o."
            )


def move_to_earlier(directory: Path, survey_directory: Path) -> None:
    """Move ``directory``, which holds one deployment's outputs, out of ``videos/``."""
    destination = _choose_destination(survey_directory, directory.name)
    directory.rename(destination)
    log_info(f"Moved the earlier results in {directory} to {destination}.")


def copy_tables_to_earlier(survey_directory: Path) -> None:
    """Copy the top-level tables, maps and report of ``survey_directory``."""
    destination = _choose_destination(survey_directory, "tables")
    destination.mkdir()
    for path in survey_directory.iterdir():
        if path.is_file() and path.suffix in (".csv", ".geojson", ".html", ".zip"):
            shutil.copy2(path, destination)
    log_info(f"Copied the previous command's tables and report to {destination}.")


def _choose_destination(survey_directory: Path, name: str) -> Path:
    (parent := survey_directory / _EARLIER_DIRECTORY).mkdir(exist_ok=True)
    return next(path for number in count(1) if not (path := parent / f"{name}-{number}").exists())
