"""Rewrites the Python arguments that the library's messages name as the running command's flags or Hydra keys.

A message puts an argument in backticks: `image_field`, `replace=True` or `split="all"`. `tern prepare` prints the first
as --image-field, and `tern evaluate` as data.image_field. A name that no command takes stays as it is.
"""

import ast
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

_ARGUMENT = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[^`]+))?`")

# The running command's flag or key for each Python argument.
_spellings: dict[str, str] = {}


def use_flags(parameters: Iterable[Any]) -> None:
    """From now on, name the flags among these parameters of a Typer command."""
    _spellings.clear()
    for parameter in parameters:
        flags = [option for option in parameter.opts if option.startswith("--")]
        if flags:
            _spellings[parameter.name] = flags[0]
            _spellings[flags[0].removeprefix("--").replace("-", "_")] = flags[0]


def use_hydra_keys(config: Mapping[str, Any]) -> None:
    """From now on, name the keys at the top of this config and in its `data` section, rather than flags."""
    if "data" in config:
        _spellings.update({key: f"data.{key}" for key in config["data"]})
    _spellings.update({key: key for key in config})


def as_typed(message: str) -> str:
    """The message with each argument as the user would type it."""
    return _ARGUMENT.sub(_spell, message)


def _spell(argument: re.Match[str]) -> str:
    spelling, value = _spellings.get(argument["name"]), argument["value"]
    if spelling is None:
        return argument[0]
    if value is None:
        return spelling
    if value.startswith("{"):  # `fields={'price': 'number'}`
        return _spell_pair(spelling, value) or argument[0]
    if spelling.startswith("--"):
        value = value.removeprefix("['").removesuffix("']")  # a flag that may be repeated takes one value
        return spelling if value == "True" else f"{spelling} {value}"
    return f"{spelling}=true" if value == "True" else f"{spelling}={value}"


def _spell_pair(spelling: str, value: str) -> str | None:
    """A dict of one entry as NAME=VALUE, quoted for a shell. None for any other text."""
    try:
        ((name, entry),) = ast.literal_eval(value).items()
    except (ValueError, SyntaxError, AttributeError, TypeError):
        return None
    pair = f"{name}={entry}"
    return f"{spelling} {shlex.quote(pair)}" if spelling.startswith("--") else f'{spelling}="[{pair!r}]"'
