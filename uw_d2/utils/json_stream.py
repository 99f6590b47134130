"""Writing JSON documents whose arrays do not fit in memory."""

import json
from collections.abc import Iterator
from pathlib import Path

from uw_d2.utils.file_io import atomic_write


def write_json_stream(path: Path, document: object) -> None:
    """Atomically write ``document`` to ``path``, consuming its iterators as JSON arrays.

    ``document`` itself, or a value of it if it is a dict, may be an iterator.
    """
    with atomic_write(path) as file:
        file.writelines(chunk.encode() for chunk in _encode_value(document))


def _encode_value(value: object) -> Iterator[str]:
    if isinstance(value, Iterator):
        yield "["
        for index, element in enumerate(value):
            yield ",\n" * (index > 0) + json.dumps(element, separators=(",", ":"))
        yield "]"
    elif isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            yield ",\n" * (index > 0) + f"{json.dumps(key)}:"
            yield from _encode_value(member)
        yield "}"
    else:
        yield json.dumps(value)
