"""The Darwin Core Archive container: an event core, two extensions, and their descriptors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring
from zipfile import ZIP_DEFLATED, ZipFile

from uw_d2.utils.file_io import atomic_write
from uw_d2.utils.tables import format_csv

type Records = Sequence[Mapping[str, object]]

_TERMS = "http://rs.tdwg.org/dwc/terms/"
_ROW_TYPES = {
    "event.txt": f"{_TERMS}Event",
    "occurrence.txt": f"{_TERMS}Occurrence",
    "extendedmeasurementorfact.txt": "http://rs.iobis.org/obis/terms/ExtendedMeasurementOrFact",
}
_TEXT_FORMAT = {
    "encoding": "UTF-8",
    "fieldsTerminatedBy": ",",
    "fieldsEnclosedBy": '"',
    "linesTerminatedBy": "\\n",
    "ignoreHeaderLines": "1",
}


def write_archive(
    path: Path,
    title: str,
    methods: Sequence[str],
    events: Records,
    occurrences: Records,
    measurements: Records,
) -> None:
    """Atomically write the ZIP file ``path``.

    Args:
        path: The file.
        title: The dataset's title.
        methods: Paragraphs for the dataset's metadata.
        events: Values by Darwin Core term. Each record of the three tables has an ``eventID``.
        occurrences: Likewise.
        measurements: Likewise.
    """
    descriptor = Element("archive", xmlns="http://rs.tdwg.org/dwc/text/", metadata="eml.xml")
    with atomic_write(path) as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for name, records in zip(_ROW_TYPES, (events, occurrences, measurements), strict=True):
            terms = list(dict.fromkeys(["eventID", *(term for row in records for term in row)]))
            rows = ([row.get(term) for term in terms] for row in records)
            archive.writestr(name, format_csv([terms, *rows]).encode(errors="replace"))
            tag, key_tag = ("core", "id") if records is events else ("extension", "coreid")
            table = SubElement(descriptor, tag, _TEXT_FORMAT, rowType=_ROW_TYPES[name])
            SubElement(SubElement(table, "files"), "location").text = name
            SubElement(table, key_tag, index="0")
            for index, term in enumerate(terms):
                SubElement(table, "field", index=str(index), term=_TERMS + term)
        for name, root in {"meta.xml": descriptor, "eml.xml": _build_eml(title, methods)}.items():
            archive.writestr(name, tostring(root, "utf-8", xml_declaration=True))


def _build_eml(title: str, methods: Sequence[str]) -> Element:
    """The publisher adds the creator, contact and license."""
    namespace = {"xmlns:eml": "https://eml.ecoinformatics.org/eml-2.2.0"}
    root = Element("eml:eml", namespace, packageId=title, system="uw_d2")
    dataset = SubElement(root, "dataset")
    SubElement(dataset, "title").text = title
    description = SubElement(
        SubElement(SubElement(dataset, "methods"), "methodStep"), "description"
    )
    for paragraph in methods:
        SubElement(description, "para").text = paragraph
    return root
