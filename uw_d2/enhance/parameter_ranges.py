"""Valid ranges of enhancer parameters, declared as ``Annotated[float, ParameterRange(...)]``."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

from uw_d2.errors import UserError


@dataclass(frozen=True)
class ParameterRange:
    """The inclusive range of a parameter's valid values."""

    minimum: float
    maximum: float


@cache
def get_step_parameters(step: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of the function ``step`` that follow the image, by name."""
    return dict(list(inspect.signature(step).parameters.items())[1:])


def require_valid_parameter(parameter: inspect.Parameter, value: Any) -> None:
    """Raise ``UserError`` if ``value`` is outside the ``ParameterRange`` of ``parameter``."""
    for limits in getattr(parameter.annotation, "__metadata__", ()):
        is_integer = parameter.annotation.__origin__ is int
        if isinstance(limits, ParameterRange) and not (
            isinstance(value, Integral if is_integer else Real)
            and limits.minimum <= float(value) <= limits.maximum
        ):
            expected_type = "an integer" if is_integer else "a number"
            raise UserError(
                f"{parameter.name} is {value!r}, but must be {expected_type} from "
                f"{limits.minimum:g} to {limits.maximum:g}."
            )
