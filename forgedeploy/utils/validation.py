"""This module validates user settings: numeric ranges, and overrides of architecture and recipe dataclasses."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin, get_type_hints

from forgedeploy.errors import UsageError

MAX_INTEGER = 2**63 - 1
"""The largest accepted integer, because libraries store integers in 64 bits."""
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a quoted string",
    tuple[int, ...]: "a list of integers",
    tuple: "a list",
    dict: "a table",
}


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> UsageError:
    """Return a UsageError for the unknown `name` of a `kind`, with the closest of `valid_names`, or all of them."""
    valid_names = sorted(valid_names)
    if close_matches := difflib.get_close_matches(name, valid_names, n=1):
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {close_matches[0]!r}?")
    return UsageError(f"Unknown {kind} {name!r}. Choose from: {', '.join(valid_names)}.")


def validate_range[N: (int, float)](name: str, value: N, minimum: float, maximum: float, integer: bool = False) -> N:
    """Return `value` if it is a number in [`minimum`, `maximum`], or raise UsageError for `name`. NaN is rejected."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral if integer else Real)
        or not minimum <= value <= maximum
    ):
        raise UsageError(
            f"{name} is {value!r}. Use {'an integer' if integer else 'a number'} from {minimum:,} to {maximum:,}."
        )
    return value


def apply_overrides[T](settings: T, overrides: Mapping[str, Any], kind: str) -> T:
    """Return a copy of the dataclass `settings` with `overrides` applied, after validating their names and types.

    `kind` describes a key in error messages.
    """
    field_types = get_type_hints(type(settings))
    for key in overrides.keys() - field_types.keys():
        raise make_unknown_name_error(kind, key, field_types)
    validated = {key: _convert_value(key, value, field_types[key]) for key, value in overrides.items()}
    return dataclasses.replace(settings, **validated)  # type: ignore[type-var]


def _convert_value(key: str, value: Any, expected_type: Any) -> Any:
    """Return `value` converted to `expected_type`, or raise UsageError for `key`."""
    import msgspec  # Imported lazily, because loading a bundle needs only the other functions.

    if get_origin(expected_type) is dict and isinstance(value, dict):  # msgspec's errors omit a table's keys.
        item_type = get_args(expected_type)[1]
        return {name: _convert_value(f"{key}.{name}", item, item_type) for name, item in value.items()}
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError:
        if choices := _list_choices(expected_type):
            raise make_unknown_name_error(key, str(value), choices) from None
        description = _TYPE_DESCRIPTIONS.get(expected_type) or _TYPE_DESCRIPTIONS[get_origin(expected_type)]
        raise UsageError(f"{key} is {value!r}, but it must be {description}.") from None


def _list_choices(expected_type: Any) -> list[str]:
    """Return the values of the `Literal` in `expected_type`, which may be optional, or [] if it has none."""
    literals = (member for member in (expected_type, *get_args(expected_type)) if get_origin(member) is Literal)
    return [choice for literal in literals for choice in get_args(literal)]
