"""Source hashes in the file names of generated images, which survive any format conversion."""

import re
from collections.abc import Iterable
from pathlib import Path

from uw_d2.structures.dataset import Sample

CONTACT_SHEET_FILE = "contact-sheet.jpg"
"""Written next to generated images, but not part of the dataset."""
_SOURCE_HASHES = re.compile(r"\.from((?:-[0-9a-f]{24})+)\.\d+")


def build_generated_name(source: Path, source_hashes: Iterable[str], index: int) -> str:
    """Return the file name of generated image number ``index`` of the image ``source``.

    Args:
        source_hashes: The content hashes of all images that contributed to it.
    """
    return f"{source.stem[:50]}.from-{'-'.join(source_hashes)}.{index:03d}.jpg"


def get_source_hashes(sample: Sample) -> list[str]:
    """Return the hashes of the images that ``sample`` was generated from; none if it is real."""
    matches = _SOURCE_HASHES.findall(sample.source.name)
    return [source_hash for match in matches for source_hash in match.split("-")[1:]]
