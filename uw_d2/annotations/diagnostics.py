"""Collecting errors and warnings per input file, so that all invalid files are reported at once."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL.Image import DecompressionBombError

from uw_d2.errors import UserError, format_list
from uw_d2.structures.dataset import BACKGROUND_LABEL, Instance, Sample, normalize_class_name
from uw_d2.utils.progress import map_with_progress

# What indexing and converting a document with an unexpected structure can raise.
_STRUCTURE_ERRORS = (
    ValueError,
    TypeError,
    AttributeError,
    IndexError,
    OverflowError,
    DecompressionBombError,
)
_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


@dataclass
class Diagnostics:
    """Messages about input files. ``errors`` stop the job; ``warnings`` are only logged."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def catch_parse_errors(self, source: Path | str) -> Iterator[None]:
        """Record a failure to read or parse the file ``source`` in ``errors``, and suppress it.

        Wrap only the parsing of ``source``: most exceptions in the block are attributed to it.
        An ``OSError`` that only a write can cause, such as ``ENOSPC``, always propagates.
        """
        try:
            yield
        except UserError as error:
            self._record_user_error(error, source)
        except KeyError as error:
            self.errors.append(f"{source}: the required key {error} is missing.")
        except UnicodeDecodeError:
            self.errors.append(f"{source}: not UTF-8 text. Save it as UTF-8.")
        except OSError as error:
            if error.errno in _WRITE_ERRNOS:
                raise
            self.errors.append(f"{source}: cannot be read ({error}).")
        except _STRUCTURE_ERRORS as error:
            self.errors.append(f"{source}: unexpected structure or value ({error}).")

    def raise_errors(self) -> None:
        """Raise one ``UserError`` that lists all ``errors``, if there are any."""
        if self.errors:
            raise UserError(f"Replace or remove these files:{format_list(sorted(self.errors))}")

    def is_instance_label(self, label: object, source: Path) -> bool:
        """Return whether ``label`` denotes an instance. An empty one is a warning on ``source``."""
        name = "" if label is None else normalize_class_name(label)
        if not name:
            self.warnings.append(f"{source}: skipped a shape without a label.")
        return name not in ("", BACKGROUND_LABEL)

    def keep_or_warn(
        self, instance: Instance | None, source: Path, description: str
    ) -> list[Instance]:
        """Return ``[instance]``, or for ``None`` warn that ``source`` has an empty shape.

        Args:
            description: Identifies the shape in the warning, such as ``"line 3"``.
        """
        if instance:
            return [instance]
        self.warnings.append(f"{source}: skipped {description}, which has no area in the image.")
        return []

    def map_samples[T](
        self, samples: Sequence[Sample], function: Callable[[Sample], T], description: str
    ) -> list[T | None]:
        """Apply ``function`` to ``samples`` in parallel, and return the results in order.

        Args:
            function: Raises ``UserError`` for an invalid input, which is recorded and gives the
                result ``None``. Any other exception, such as a failed cache write, propagates.
            description: The label of the progress bar.
        """

        def process_sample(sample: Sample) -> T | None:
            try:
                return function(sample)
            except UserError as error:
                self._record_user_error(error, sample.source)
                return None

        return map_with_progress(process_sample, samples, description)

    def _record_user_error(self, error: UserError, source: Path | str) -> None:
        message = str(error)
        self.errors.append(message if message.startswith(str(source)) else f"{source}: {message}")


def check_samples(
    samples: Sequence[Sample], function: Callable[[Sample], object], description: str
) -> None:
    """Call ``function`` on all ``samples``, then raise one ``UserError`` for the invalid ones.

    See ``Diagnostics.map_samples`` for ``function`` and ``description``.
    """
    diagnostics = Diagnostics()

    def call_and_discard_result(sample: Sample) -> None:
        function(sample)

    diagnostics.map_samples(samples, call_and_discard_result, description)
    diagnostics.raise_errors()
