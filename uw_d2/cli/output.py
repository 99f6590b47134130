"""Printing results to standard output, and user errors to standard error."""

import io
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from uw_d2.errors import UserError, format_list


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a message on ``UserError`` or ``OSError``, and with status 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The encoding may lack a name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """Print ``rows`` in aligned columns under ``header``, or nothing if there are no rows."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(header, *rows, strict=True)]
    for first_cell, *cells in [header, *rows] if rows else ():
        print(f"  {first_cell:{widths[0]}}", *map(str.rjust, map(str, cells), widths[1:]), sep="  ")


def print_json(results: Mapping[str, Any]) -> None:
    """Print ``results`` as strict JSON, in which an undefined metric is null instead of NaN."""
    print(json.dumps(json.loads(json.dumps(results), parse_constant=lambda _: None), indent=2))


def raise_on_failures(failures: list[str]) -> None:
    """Raise a ``UserError`` that lists ``failures``, one message per skipped file, if any."""
    if failures:
        raise UserError(f"These files were skipped:{format_list(failures, len(failures))}")
