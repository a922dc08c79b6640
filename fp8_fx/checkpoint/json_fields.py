"""Read the fields of a config that someone else wrote, with errors that name the field."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

Json = Mapping[str, Any]
Value = TypeVar("Value")
_TYPE_NAMES = {dict: "an object", list: "a list", int: "a whole number", str: "a text"}


def choice(config: Json, key: str, allowed: Collection[Value], default: object = None) -> Value:
    """The one of `allowed` that the config has under `key`, in any letter case."""
    value = default if config.get(key) is None else config[key]
    for option in allowed:
        if option == value or (isinstance(option, str) and option.lower() == str(value).lower()):
            return option
    raise ValueError(
        f"The quantization config has {key!r}: {value!r}. "
        f"Here fp8_fx reads {', '.join(map(repr, allowed))}."
    )


def typed(config: Json, key: str, kind: type, of: type = object) -> Any:
    """The value under `key`, or an empty one. `of` is the type of what it contains."""
    value = kind() if config.get(key) is None else config[key]
    if not isinstance(value, kind):
        raise ValueError(f"{key!r} in the config must be {_TYPE_NAMES[kind]}, not {value!r:.60}.")
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        if not all(isinstance(item, of) for item in items):
            raise ValueError(f"Each entry of {key!r} in the config must be {_TYPE_NAMES[of]}.")
    return value
