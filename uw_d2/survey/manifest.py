"""The manifest ``survey.json``, which makes a survey's directory self-describing."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from uw_d2.errors import UserError
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.measurements import RESULT_FILE
from uw_d2.survey.settings import Settings
from uw_d2.survey.taxa import Taxa
from uw_d2.utils.file_io import write_bytes

MANIFEST_FILE = "survey.json"
_FORMAT_VERSION = 2
_VERBATIM_FIELDS = (
    *("name", "subdirectory", "footage_hash", "file_hashes", "store_key"),
    *("site", "area", "attributes", "site_time", "site_position", "boundaries"),
)


@dataclass(frozen=True)
class Survey:
    """A survey's directory, as the most recent command left it.

    Attributes:
        directory: The survey's directory.
        deployments: Those with a result, in the order of the tables.
        settings: The command's settings.
        instance_classes: The classes that are counted.
        semantic_classes: The classes of cover.
        methods: Descriptions of the models and settings, by heading.
        failures: One message per input that could not be read, or only in part.
        warnings: Messages about the inputs that are not errors.
        group_by: The columns of the sites table by which ``group_means.csv`` is grouped.
        taxa: The Darwin Core terms of each class in the taxa table.
        has_manifest: False for a format 1 survey. It has no ``files``, settings, sites or methods,
            and its ``footage_hash`` values are its store keys.
    """

    directory: Path
    deployments: list[Deployment]
    settings: Settings
    instance_classes: list[str]
    semantic_classes: list[str]
    methods: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    group_by: list[str] = field(default_factory=list)
    taxa: Taxa = field(default_factory=dict)
    has_manifest: bool = True


def open_survey(directory: Path | str) -> Survey:
    """Open the survey in ``directory``. Each deployment's data is read when it is first used.

    Raises:
        UserError: ``directory`` holds no finished deployment, or its manifest is unreadable.
    """
    directory = Path(directory).absolute()
    if not (path := directory / MANIFEST_FILE).exists():
        return _open_format_1_survey(directory)
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest.pop("format")
        survey = _parse_manifest(manifest, directory) if version <= _FORMAT_VERSION else None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged ({error!r}). Delete it, and repeat the survey command."
        ) from None
    if survey is None:
        raise UserError(f"{path} was written by a newer uw_d2. Upgrade to open it.")
    return survey


def write_manifest(survey: Survey) -> None:
    """Write ``survey`` to the manifest in its directory."""
    manifest = {"format": _FORMAT_VERSION} | vars(survey)
    del manifest["has_manifest"]
    manifest["settings"] = asdict(survey.settings) | _format_interval(survey.settings)
    manifest["deployments"] = [
        {name: getattr(deployment, name) for name in (*_VERBATIM_FIELDS, "files")}
        | _format_interval(deployment.settings)
        for deployment in survey.deployments
    ]
    content = json.dumps(manifest, indent=1, default=os.fspath)
    write_bytes(survey.directory / MANIFEST_FILE, content.encode())


def _format_interval(settings: Settings) -> dict[str, float | None]:
    """JSON has no infinity."""
    return {"start": settings.start, "end": None if math.isinf(settings.end) else settings.end}


def _parse_interval(entry: dict[str, Any]) -> dict[str, Any]:
    return {"start": entry["start"], "end": entry["end"] or math.inf}


def _parse_manifest(manifest: dict[str, Any], directory: Path) -> Survey:
    settings = Settings(**manifest["settings"] | _parse_interval(manifest["settings"]))
    original_directory = Path(manifest["directory"])

    def locate_file(path: Path) -> Path:
        """The footage may have moved together with the survey, as on an external drive."""
        if directory == original_directory or path.anchor != original_directory.anchor:
            return path
        moved_path = directory / os.path.relpath(path, original_directory)
        return path if path.exists() else Path(os.path.normpath(moved_path))

    deployments = []
    for entry in manifest["deployments"]:
        for name in (entry["subdirectory"], entry["store_key"]):
            if name in ("", "..") or Path(name).name != name:
                raise ValueError(f"{name!r} is not a file name")
        deployments.append(
            Deployment(
                directory,
                files=tuple(locate_file(Path(path)) for path in entry["files"]),
                settings=replace(settings, **_parse_interval(entry)),
                **{name: entry[name] for name in _VERBATIM_FIELDS},
            )
        )
    manifest |= {"directory": directory, "deployments": deployments, "settings": settings}
    return Survey(**manifest)


def _open_format_1_survey(directory: Path) -> Survey:
    deployments = []
    for path in sorted(directory.glob(f"videos/*/{RESULT_FILE}")):
        result = json.loads(path.read_bytes())
        name, key = result["video"], Path(result["journal"]).name
        deployments.append(
            Deployment(directory, name, path.parent.name, key, (), (), key, Settings())
        )
    if not deployments:
        raise UserError(
            f"{directory} holds no finished survey: expected {MANIFEST_FILE}. Run or repeat "
            "`uw-d2 survey` with this directory as -o."
        )
    counts, cover = (list(deployments[0].result[key]) for key in ("counts", "cover"))
    return Survey(directory, deployments, Settings(), counts, cover, has_manifest=False)
