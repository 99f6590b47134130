"""The files that name the classes of masks: text lists, tables, JSON and Ultralytics' YAML."""

import csv
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from uw_d2.annotations.dataset_yaml import YAML_SUFFIXES, read_dataset_yaml
from uw_d2.annotations.documents import read_json
from uw_d2.annotations.formats.label_encoding import BACKGROUND_CLASS, ClassEntry
from uw_d2.annotations.formats.mask_codec import format_color, get_voc_color, pack_color
from uw_d2.errors import UserError
from uw_d2.structures.dataset import BACKGROUND_LABEL, IGNORE_LABEL, normalize_class_name
from uw_d2.structures.types import IGNORE_INDEX

CLASS_NAME_FILES = (
    *("labelmap.txt", "label_colors.txt", "class_dict.csv"),
    *("class_names.txt", "classes.txt", "labels.txt", "label_names.txt"),
    *("_classes.csv", "classes.csv", "class_names.csv"),
    *("id2label.json", "label2id.json", "classes.json", "class_names.json", "colors.json"),
)
"""In order of precedence."""
MAX_CLASS_FILE_BYTES = 1_000_000

_CLASS_FILE_STEM = re.compile(
    r"(.*[ _-])?(class(es)?|labels?|categor(y|ies)|id2label|label2id)"
    r"([ _-]?(names?|map|mapping|list|dict|ids?|index|colou?rs?|colou?rmap))?",
    re.IGNORECASE,
)
_IGNORE_NAME = re.compile(r"ignored?([ _](label|index))?|void|unlabell?ed")
_INDEX_HEADING = re.compile(r"(?<![a-z])(id|index|value)(?![a-z])", re.IGNORECASE)
_NAME_HEADING = re.compile(r"(class|label)?[ _]?name|class|label", re.IGNORECASE)
_INVALID_COLOR_MESSAGE = "line {!r} has no valid color. Expected a line like `fish:255,255,0::`."
_RGB = r"(?P<r>\d+)[,; \t]+(?P<g>\d+)[,; \t]+(?P<b>\d+)"
_COLOR = rf"(?:{_RGB}|#(?P<hex>[0-9a-fA-F]{{6}}))"
_INDEX = r"(?P<index>-?\d+)(?:\.0+)?"
_SEPARATOR = r" *[,;\t] *"
_COLORLESS_LINE = re.compile(r"(?P<name>[^:]+)::[^:]*:[^:]*")
"""A line of Datumaro's ``labelmap.txt``, whose masks then have VOC's colors."""
_COLOR_LINE_PATTERNS = [
    re.compile(rf"(?P<name>.+?):\s*{_COLOR}\s*(:.*)?"),  # CVAT
    re.compile(rf"{_INDEX}{_SEPARATOR}(?P<name>.*?[^\d,;\s].*?){_SEPARATOR}{_COLOR}"),
    re.compile(rf"(?P<name>.+?){_SEPARATOR}{_INDEX}{_SEPARATOR}{_COLOR}"),
    re.compile(rf"(?P<name>.+?){_SEPARATOR}{_COLOR}"),
    re.compile(rf"{_COLOR}\s+(?P<name>.+)"),  # CamVid
]
_INDEX_LINE_PATTERNS = [
    re.compile(rf"{_INDEX} *(?P<separator>[,;\t]) *(?P<name>.+?)((?P=separator).*)?"),
    re.compile(rf"{_INDEX}( *[:=] *| +)(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?) *[,;\t:=] *{_INDEX}"),
]


def is_class_file(file: Path) -> bool:
    """Return whether ``file`` has the name of a class list."""
    return file.name.lower() in CLASS_NAME_FILES


def may_be_class_file(file: Path) -> bool:
    """Return whether ``file`` is named like a class list, or is a configuration that has one."""
    if file.name in ("config.json", "dataset_meta.json"):  # Hugging Face's and Datumaro's.
        with file.open("rb") as stream:
            return bool(re.search(b'"(id2label|label_map)"', stream.read(MAX_CLASS_FILE_BYTES)))
    return bool(_CLASS_FILE_STEM.fullmatch(file.stem))


def read_class_list(path: Path) -> list[ClassEntry]:
    """Return the classes in ``path``, with normalized names and in order of their indices.

    Either all entries have an index or none has, and likewise a color.
    """
    if (byte_count := path.stat().st_size) > MAX_CLASS_FILE_BYTES:
        raise UserError(f"has {byte_count:,} bytes, expected at most {MAX_CLASS_FILE_BYTES:,}.")
    if path.suffix.lower() in YAML_SUFFIXES:
        entries = _read_yaml_classes(path)
    elif path.suffix.lower() == ".json":
        entries = _read_json_classes(path)
    else:
        entries = _read_text_classes(path)
    entries = [_normalize_entry(entry) for entry in entries if (entry.index or 0) >= 0]
    _require_distinct(((x.index, x.name) for x in entries if x.index is not None), "index")
    colors = ((format_color(x.color), x.name) for x in entries if x.color is not None)
    _require_distinct(colors, "color")
    if not all(entry.name for entry in entries):
        raise UserError("has a class with an empty name. Expected a name for each class.")
    # LabelMe gives a leading __ignore__ the index -1.
    if entries[:1] == [ClassEntry(IGNORE_LABEL)]:
        del entries[0]
    return sorted(entries, key=lambda entry: entry.index or 0)


def _read_text_classes(path: Path) -> list[ClassEntry]:
    lines, is_table = _read_lines(path), path.suffix.lower() == ".csv"
    if not lines:
        return []
    if all(matches := list(map(_COLORLESS_LINE.fullmatch, lines))):
        names = [match["name"] for match in matches if match]
        return [ClassEntry(name, index, get_voc_color(index)) for index, name in enumerate(names)]
    may_have_header = not re.search(r"\d", lines[0])
    rows = lines[may_have_header:]
    for pattern in _COLOR_LINE_PATTERNS:
        if any(map(pattern.fullmatch, lines)):
            has_header = may_have_header and not pattern.fullmatch(lines[0])
            return [_parse_color_line(line, pattern.fullmatch(line)) for line in lines[has_header:]]
    # Before a name such as `2 spot goby`, a first line without digits is a class too.
    if is_table or not may_have_header or _INDEX_HEADING.search(lines[0]):
        for pattern in _INDEX_LINE_PATTERNS:
            if rows and all(matches := list(map(pattern.fullmatch, rows))):
                return [ClassEntry(row["name"], int(row["index"])) for row in matches if row]
    # Unlike `type 1` and `type 2`, rows like `fish 1` differ in both parts.
    pairs = [(row[1], row[2]) for line in lines if (row := re.fullmatch(r"(.+) (\d+)", line))]
    if len(lines) > 1 and len(dict(pairs)) == len({index for _, index in pairs}) == len(lines):
        return [ClassEntry(name, int(index)) for name, index in pairs]
    if is_table and re.search(r"\t|^\d+$", "\n".join(lines), re.MULTILINE):
        invalid_rows = (x for x in rows if not any(y.fullmatch(x) for y in _INDEX_LINE_PATTERNS))
        cells = next(invalid_rows, lines[0])[:60].split("\t")
        raise UserError(
            f"the row {cells} is not a class. Expected at most one header row, then only rows "
            "like `1,fish` or `fish,255,255,0`."
        )
    if invalid_line := next((x for x in lines if re.search(r"\d,\s*\d|::", x)), None):
        raise UserError(_INVALID_COLOR_MESSAGE.format(invalid_line))
    has_header = is_table and bool(_NAME_HEADING.fullmatch(lines[0]))
    return list(map(ClassEntry, lines[has_header:]))


def _read_lines(path: Path) -> list[str]:
    """Return the lines of ``path`` without comments and blanks. Tabs separate a table's cells."""
    lines = path.read_text("utf-8-sig").splitlines()
    if path.suffix.lower() == ".csv":
        delimiter = max("\t;,", key=lambda candidate: sum(candidate in line for line in lines))
        try:
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise UserError(f"not a CSV table ({error}).") from None
        lines = ["\t".join(" ".join(cell.split()) for cell in row) for row in rows]
    # Spreadsheets add quotes, and empty cells at the end of a row.
    lines = [line.replace('"', "").strip(",; \t") for line in lines]
    return [line for line in lines if line and not line.startswith("# ")]


def _parse_color_line(line: str, match: re.Match[str] | None) -> ClassEntry:
    if not match or not (match["hex"] or max(int(match[channel]) for channel in "rgb") <= 255):
        raise UserError(_INVALID_COLOR_MESSAGE.format(line))
    color = int(match["hex"], 16) if match["hex"] else pack_color(*(int(match[x]) for x in "rgb"))
    index = match.groupdict().get("index")
    return ClassEntry(match["name"], None if index is None else int(index), color)


def _read_json_classes(path: Path) -> list[ClassEntry]:
    entries = _parse_json_classes(read_json(path))
    color_file = path.with_name("colors.json")
    if color_file != path and color_file.is_file():  # As in Coralscapes.
        colors = {x.name: x.color for x in _parse_json_classes(read_json(color_file))}
        if all(colors.get(entry.name) is not None for entry in entries):
            return [replace(entry, color=colors[entry.name]) for entry in entries]
    return entries


def _parse_json_classes(document: Any) -> list[ClassEntry]:
    match document:
        case {"id2label": dict(classes)} | {"label2id": dict(classes)}:
            return _parse_json_classes(classes)
        case {"classes": dict(classes) | list(classes)} | {"label_map": dict(classes)}:
            return _parse_json_classes(classes)
        case list() if _are_all(document, str):
            return list(map(ClassEntry, document))
        case list() if _are_all(document, dict) and all({"id", "name"} <= {*x} for x in document):
            return [ClassEntry(entry["name"], int(entry["id"])) for entry in document]
        case dict() if _are_all(document.values(), int):
            return [ClassEntry(name, index) for name, index in document.items()]
        case dict() if _are_all(document.values(), str) and _are_indices(document):
            return [ClassEntry(name, int(index)) for index, name in document.items()]
        case dict() if None not in (colors := list(map(_parse_json_color, document.values()))):
            return [ClassEntry(x, None, color) for x, color in zip(document, colors, strict=True)]
    raise UserError(
        'is not a class list. Expected JSON like {"0": "water", "1": "fish"}, {"fish": 1} or '
        '{"fish": [255, 255, 0]}.'
    )


def _parse_json_color(value: Any) -> int | None:
    match value:
        case [int(), int(), int()] if min(value) >= 0 and max(value) <= 255:
            return int(pack_color(*value))
        case str() if re.fullmatch("#[0-9a-fA-F]{6}", value):
            return int(value[1:], 16)
    return None


def _read_yaml_classes(path: Path) -> list[ClassEntry]:
    config = read_dataset_yaml(path)
    document = config.document if config else {}
    names, mapping = document.get("names"), document.get("label_mapping") or {}
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not (isinstance(names, dict) and _are_all(names.values(), str) and _are_indices(names)):
        raise UserError("`names` must list the classes, as in `names: [water, fish]`.")
    names = {int(index): name for index, name in names.items()}
    if len(names) == 1:  # Ultralytics' binary task.
        names = dict(enumerate([BACKGROUND_CLASS, *names.values()]))
    targets = {str(index): name for index, name in names.items()}
    targets |= dict.fromkeys(["ignore_label", str(IGNORE_INDEX)], IGNORE_LABEL)
    if not (isinstance(mapping, dict) and _are_all(mapping.values(), str)) or not (
        _are_indices(mapping) and targets.keys() >= set(mapping.values())
    ):
        raise UserError("`label_mapping` must map pixel values to `ignore_label` or to `names`.")
    mapped_names = {int(value): targets[target] for value, target in mapping.items()}
    return [ClassEntry(name, index) for index, name in (names | mapped_names).items()]


def _normalize_entry(entry: ClassEntry) -> ClassEntry:
    name = normalize_class_name(entry.name)
    if entry.index == IGNORE_INDEX and _IGNORE_NAME.fullmatch(name):
        name = IGNORE_LABEL
    return replace(entry, name=BACKGROUND_CLASS if name == BACKGROUND_LABEL else name)


def _require_distinct(names_by_code: Iterable[tuple[object, str]], kind: str) -> None:
    first_names: dict[object, str] = {}
    for code, name in names_by_code:
        if first_names.setdefault(code, name) != name:
            raise UserError(
                f"{first_names[code]!r} and {name!r} both have the {kind} {code}. "
                f"Expected a different {kind} for each class."
            )


def _are_all(values: Iterable[Any], expected_type: type) -> bool:
    return all(isinstance(value, expected_type) for value in values)


def _are_indices(keys: Iterable[Any]) -> bool:
    return all(re.fullmatch(r"-?\d+", str(key).strip()) for key in keys)
