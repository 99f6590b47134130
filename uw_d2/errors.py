"""The exception that commands print without a traceback, and helpers for its messages."""

from collections.abc import Sequence
from importlib.util import find_spec


class UserError(ValueError):
    """Invalid user input. The message names the file or parameter, the cause and the fix."""


def format_list(lines: Sequence[str], max_lines: int = 20) -> str:
    """Return ``lines`` indented, each after a newline, and truncated after ``max_lines``."""
    overflow = [f"... and {len(lines) - max_lines} more"] if len(lines) > max_lines else []
    return "".join(f"\n  {line}" for line in [*lines[:max_lines], *overflow])


def format_count(count: int, noun: str) -> str:
    """Return ``count`` followed by ``noun``, in the plural unless ``count`` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def require_detectron2() -> None:
    """Raise ``UserError`` with install instructions if Detectron2 or timm is missing."""
    if not find_spec("detectron2"):
        raise UserError(
            "This needs Detectron2, which is not on PyPI. Install it with "
            "`conda install -c conda-forge detectron2=0.6`, or run `make env` in a clone of uw_d2. "
            "On Windows, do either in WSL 2."
        )
    require_extra("train", "timm")


def require_extra(extra: str, *modules: str) -> None:
    """Raise ``UserError`` naming the package ``extra`` if any of its ``modules`` is missing."""
    if not all(map(find_spec, modules)):
        raise UserError(
            f'This needs uw_d2\'s `{extra}` extra. In a clone, run `pip install ".[{extra}]"`.'
        )
