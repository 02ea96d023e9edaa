"""Classes named by `_target_`: making objects from such descriptions, and describing objects without pickling them."""

import importlib.util
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from tern.errors import TernError, abridge

T = TypeVar("T")

TARGET = "_target_"
_PLAIN = bool | int | float | str | None


class Part:
    """Remembers the arguments that it was made with, so that a run can make it again."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        part = super().__new__(cls)
        part.__dict__["_arguments"] = arguments, keywords
        return part


def describe(value: Any, *, strict: bool = False) -> Any:
    """`value` as plain data, with a `_target_` for each object in it.

    With `strict`, refuse whatever `instantiate` could not make again from that data.
    """
    again = partial(describe, strict=strict)
    if isinstance(value, _PLAIN | os.PathLike):
        return json.loads(json.dumps(value, default=os.fspath))  # NumPy's floats become Python's
    if isinstance(value, list | tuple):
        return [again(item) for item in value]
    if isinstance(value, dict):
        return {key: again(item) for key, item in value.items()}
    if isinstance(value, partial) and not value.args:
        return again(value.func) | again(value.keywords)
    if inspect.isclass(value) or inspect.isroutine(value):
        if strict and "<" in value.__qualname__:
            raise TernError(f"A run could not find {value.__qualname__} again. Define it at the top of a module.")
        return {TARGET: _name(value), "_partial_": True} | _closed_over(value)
    signature, target = inspect.signature(type(value).__init__), {TARGET: again(type(value))[TARGET]}
    if isinstance(value, Part):
        names = list(signature.parameters)[1:]
        return target | again(dict(zip(names, value._arguments[0], strict=False)) | value._arguments[1])
    if strict:
        raise TernError(f"A run cannot record a {type(value).__name__}. Give a model's parts only plain values.")
    return target | {name: own for name in signature.parameters if isinstance(own := getattr(value, name, ...), _PLAIN)}


def plain_defaults(kind: type) -> dict[str, Any]:
    """The defaults of a class's settings. A run records them, so that editing one does not change a trained model."""
    parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return {own.name: own.default for own in parameters if isinstance(own.default, _PLAIN)}


def make(kind: type[T], value: Any, key: str, *arguments: Any) -> T:
    """`instantiate`, for a setting that must give a `kind` of object. A class or a `partial` is called."""
    made = instantiate(value, key, *arguments)
    if inspect.isclass(made) or isinstance(made, partial):
        made = _call(made, key, arguments, {})
    if not isinstance(made, kind):
        raise TernError(f"{key} must be a {kind.__name__}, named by {key}._target_; got a {type(made).__name__}.")
    return made


def instantiate(value: Any, key: str, *arguments: Any) -> Any:
    """Make the object that `value`, the setting `key`, describes; `arguments` come before its own. Objects that
    exist already pass through.

    Hydra's function of this name would also resolve `${...}` in a run's manifest, which can name any code.
    """
    if isinstance(value, list):
        return [instantiate(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    keywords = {name: instantiate(item, f"{key}.{name}") for name, item in value.items() if not _is_directive(name)}
    if TARGET not in value:
        return keywords
    target = locate(value[TARGET], key) if isinstance(value[TARGET], str) else value[TARGET]
    if value.get("_partial_") and not arguments:
        return partial(target, **keywords) if keywords else target
    return _call(target, key, arguments, keywords)


def locate(name: str, key: str) -> Any:
    """The class or function with this dotted name."""
    check_findable(name, key)
    module, _, rest = name.partition(".")
    try:
        return pkgutil.resolve_name(f"__main__.{rest}" if module == _script_name() else name)
    except (ImportError, AttributeError, ValueError) as error:
        advice = " Move it from the notebook into a module, and name that in run.json." * (module == "__main__")
        raise TernError(f"{key}: cannot import {name} ({error}).{advice}") from error


def check_findable(name: object, key: str) -> None:
    """Refuse a `_target_` whose package is neither installed nor in the working directory. Imports nothing."""
    package, _, rest = str(name).partition(".")
    if not (package.isidentifier() and rest):
        raise TernError(f"{key}._target_ names a class as module.Class; got {name!r}.")
    if package in (*sys.modules, _script_name()) or importlib.util.find_spec(package):
        return
    sys.path.append(str(Path.cwd()))  # an installed command does not look there by itself
    if importlib.util.find_spec(package) is None:
        raise TernError(f"{key}: there is no module {package!r} for {name}. Install it, or run from its folder.")


def targets_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each `_target_` in nested settings, after the key of its section."""
    if isinstance(value, dict) and TARGET in value:
        yield key, value[TARGET]
    for name, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from targets_in(item, f"{key}.{name}".lstrip("."))


def foreign_targets(description: Any) -> list[str]:
    """The names in `description` that are not parts of a model that tern defines."""
    return [name for key, name in targets_in(description) if not _is_built_in(str(name), key)]


def check_trusted(description: Any, holder: Path) -> None:
    if names := foreign_targets(description):
        raise TernError(
            f"{holder} names code outside tern: {abridge(names)}. If you trust it, allow its import with "
            "--trust-code, or trust_code=true in train and evaluate, or trust_code=True in Python."
        )


def _is_built_in(name: str, key: str) -> bool:
    # The prefix alone proves nothing, since `tern.models.run.re.compile` has it too.
    if not name.startswith(("tern.models.", "tern.backbones.")):
        return False
    found = locate(name, key or "model")
    return inspect.isclass(found) and issubclass(found, Part) and found.__module__.startswith("tern.")


def _call(target: Any, key: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if isinstance(target, partial):
        return _call(target.func, key, (*target.args, *arguments), target.keywords | keywords)
    # A Part's own signature is that of `__new__`, which takes anything.
    is_part = inspect.isclass(target) and issubclass(target, Part)
    signature = inspect.signature(partial(target.__init__, None) if is_part else target)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[len(arguments) :]) or "none"
        advice = " To drop the settings of the recipe's loss, give ~loss +loss._target_=CLASS." * (key == "loss")
        raise TernError(f"{key}: cannot make a {target.__name__}: {error}. Its settings: {known}.{advice}") from None
    return target(*arguments, **keywords)


def _closed_over(function: Any) -> dict[str, Any]:
    """What tells one closure or lambda from another of the same name."""
    if not inspect.isfunction(function) or "<" not in function.__qualname__:
        return {}
    captured = {
        name: own for name, own in inspect.getclosurevars(function).nonlocals.items() if isinstance(own, _PLAIN)
    }
    return describe(captured) | {
        "numbers": [own for own in function.__code__.co_consts if isinstance(own, int | float)]
    }


def _is_directive(name: object) -> bool:
    return name in (TARGET, "_partial_", "_convert_")


def _name(target: Any) -> str:
    module = (target.__module__ == "__main__" and _script_name()) or target.__module__
    return f"{module}.{target.__qualname__}"


def _script_name() -> str | None:
    """The name under which another process would import the running script."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.stem if script.suffix == ".py" and script.stem != "tern" else None  # nor is the command a module
