"""Parsing the JSON and XML files of a dataset, before their format is known."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.errors import UserError

MAX_XML_BYTES = 50_000_000


def iterate_documents[T](
    files: list[Path], read_file: Callable[[Path], T], diagnostics: Diagnostics
) -> Iterator[tuple[Path, T]]:
    """Yield each of ``files`` that ``read_file`` parses, with its content."""
    for file in files:
        documents = []
        with diagnostics.catch_parse_errors(file):
            documents.append((file, read_file(file)))
        yield from documents


def read_json(file: Path) -> Any:
    """Return the content of the JSON ``file``, or raise ``UserError``."""
    try:
        return json.loads(file.read_bytes())
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"not valid JSON ({error}). Save it again, or remove it.") from None


def read_xml(file: Path) -> Element:
    """Return the document element of the XML ``file``, or raise ``UserError``."""
    if (byte_count := file.stat().st_size) > MAX_XML_BYTES:
        raise UserError(f"has {byte_count:,} bytes, expected at most {MAX_XML_BYTES:,} of XML.")
    try:
        root: Element = ElementTree.fromstring(file.read_bytes())
    except DefusedXmlException:
        raise UserError("declares XML entities, which are not read. Remove its DOCTYPE.") from None
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"not valid XML ({error}). Save it again as UTF-8, or remove it.") from None
    return root
