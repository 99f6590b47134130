"""``--import``: the user's own datasets, components, enhancers and config keys."""

import re
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from uw_d2.errors import UserError

_MODULES: dict[str, ModuleType] = {}


def import_plugins(sources: Iterable[str] | None) -> None:
    """Import each of ``sources``, a Python file or a module's name, unless it already was.

    An exception in the user's code keeps its traceback.
    """
    for source in sources or ():
        is_file = source.endswith(".py") or Path(source).is_file()
        key = str(Path(source).resolve()) if is_file else source
        if key not in _MODULES:
            _MODULES[key] = _import_file(Path(key)) if is_file else _import_by_name(source)


def get_plugin_sources() -> list[str]:
    """Return what ``import_plugins`` needs to repeat the imports in another process."""
    return list(_MODULES)


def get_config_extensions() -> list[Callable[[Any], object]]:
    """Return the imported modules' ``add_*_config`` functions, which add keys to a config."""
    return [
        function
        for module in _MODULES.values()
        for name, function in vars(module).items()
        if re.fullmatch(r"add_(\w+_)?config", name) and name != "add_uw_config"
    ]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"--import {path}: expected an existing .py file.")
    # As for a script, its neighbors can be imported, and worker processes can find it by name.
    name = path.parent.name if path.stem == "__init__" else path.stem
    sys.path.append(str(path.parents[path.stem == "__init__"]))
    installed_spec = find_spec(name) if name.isidentifier() else None
    if installed_spec and installed_spec.origin and Path(installed_spec.origin).resolve() == path:
        return import_module(name)
    # Its name is that of another module, such as datasets.py, or is no valid name.
    spec: Any = spec_from_file_location(f"uw_d2_plugin_{len(_MODULES)}", path)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_by_name(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"--import {name}: expected a .py file or the name of a module.")
    sys.path.append(str(Path.cwd()))
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"--import {name}: no such module is installed or in the working directory."
        ) from None
