"""The kinds of value that a setting can have. pydantic checks them, and errors name the key."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    TypeAdapter,
    ValidationError,
)

from ivme_train.errors import InputError, suggest

T = TypeVar("T")
MOST_SUGGESTED = 12
LISTS_EVERY_KEY = "ivme-train --cfg job lists every key."
# Hydra's flags for instantiate(), which users copy along with a _target_. We have no use for them.
HYDRA_FLAGS = ("_partial_", "_convert_", "_recursive_")


def _numeric(value: Any) -> Any:
    """Accept any finite number. pydantic alone would read true as 1, or refuse 1e4 as an int."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(value) < 1e300):
        raise ValueError("not a finite number")
    return value


def _text(value: Any) -> str:
    """Accept any text that is not empty. pydantic's own check refuses undecodable file names."""
    if not (isinstance(value, str) and value):
        raise ValueError("not text")
    return value


def _listed(value: Any) -> Any:
    """Wrap a single value in a list."""
    return value if isinstance(value, list | tuple) else [value]


def _arguments(value: Any) -> dict[str, Any]:
    """Accept a mapping of plain data, which a run can save. Lists become tuples, which hash."""

    def frozen(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return tuple(map(frozen, item))
        if not isinstance(item, str | numbers.Real | None):
            raise InputError("The arguments of a _target_ must be numbers, text or lists of them.")
        return _numeric(item) if isinstance(item, float) else item

    if not isinstance(value, dict | None):
        raise ValueError("not a mapping")
    return {str(key): frozen(item) for key, item in (value or {}).items() if key not in HYDRA_FLAGS}


def _call(value: Any) -> dict[str, Any]:
    """Accept an empty mapping, or one with a _target_ and its arguments."""
    if value and not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError("no target")
    return _arguments(value)


# The last annotation of each kind describes it in error messages.
Arguments = Annotated[dict[str, Any], PlainValidator(_arguments), "a mapping of names to values"]
Call = Annotated[dict[str, Any], PlainValidator(_call), "a _target_ and its arguments"]
Whole = Annotated[int, BeforeValidator(_numeric)]
Number = Annotated[float, BeforeValidator(_numeric)]
Count = Annotated[Whole, Field(gt=0), "a whole number above 0"]
Index = Annotated[Whole, Field(ge=0, lt=2**63), "a whole number from 0 to 2^63"]
Positive = Annotated[Number, Field(gt=0), "a number above 0"]
NonNegative = Annotated[Number, Field(ge=0), "a number, 0 or more"]
Fraction = Annotated[Number, Field(ge=0, le=1), "a number from 0 to 1"]
Share = Annotated[Number, Field(gt=0, le=1), "a number above 0, up to 1"]
Momentum = Annotated[Number, Field(ge=0, lt=1), "a number from 0 to below 1"]
Betas = Annotated[tuple[Momentum, Momentum], "two numbers in [0, 1)"]
Flag = Annotated[StrictBool, "true or false"]
Text = Annotated[str, PlainValidator(_text), "text that is not empty"]
Several = Annotated[tuple[T, ...], Field(min_length=1), BeforeValidator(_listed)]


class Section:
    """The base of the dataclasses that hold settings.

    The files in conf/ hold the defaults and explain each key. A field's own default only lets code
    build a section without naming a feature that it does not use. What a stored config lacks is
    filled in by `migrations`.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012


@functools.cache
def field_types(section: Any) -> dict[str, Any]:
    """Return the annotated type of each field of a section."""
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def is_section(kind: Any) -> bool:
    """Return whether this type is a section, and so has keys of its own."""
    return dataclasses.is_dataclass(kind)


def bare(kind: Any) -> Any:
    """Return the type without its `Annotated` wrapper."""
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def dotted_keys(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield the key of every setting and subsection, as an override names it."""
    for name, kind in field_types(section).items():
        yield prefix + name
        if is_section(bare(kind)):
            yield from dotted_keys(bare(kind), f"{prefix}{name}.")


_adapter = functools.cache(TypeAdapter[Any])


def check(kind: Any, value: Any, key: str = "") -> Any:
    """Return `value` as a `kind`, which may be a whole section, or raise InputError.

    `key` is the value's name in the message.
    """
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key also leaves the right one missing, and the misspelling is the better clue.
    unknown = [problem for problem in problems if problem["type"] == "unexpected_keyword_argument"]
    first = (unknown or problems)[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        raise cause
    raise InputError(_explain(kind, value, key, first["loc"]))


def _explain(kind: Any, value: Any, key: str, location: tuple[int | str, ...]) -> str:
    """Follow pydantic's location into `value`, and say what is wrong with the setting there."""
    for part in location:
        if not isinstance(value, dict):
            break
        prefix = f"{key}." if key else ""
        section = bare(kind)
        if is_section(section):
            if part not in field_types(section):
                keys = list(dotted_keys(section, prefix))
                otherwise = LISTS_EVERY_KEY if len(keys) > MOST_SUGGESTED else None
                return f"Unknown key {prefix}{part}. {suggest(f'{prefix}{part}', keys, otherwise)}"
            kind = field_types(section)[str(part)]
        elif get_origin(section) is dict:
            kind = get_args(section)[1]
        else:
            break
        key = f"{prefix}{part}"
        if part not in value:
            return f"{key} is missing: set it to {_describe(kind)}."
        value = value[part]
    return f"{key or 'A config'} must be {_describe(kind)}, not {value!r}."


def _describe(kind: Any) -> str:
    """Return the values of this kind in words, such as 'a number above 0 or null'."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        descriptions = [argument for argument in args if isinstance(argument, str)]
        return descriptions[-1] if descriptions else _describe(args[0])
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, args))
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin is tuple:
        return f"{_describe(args[0])} or a list of such"
    return "null" if kind is NoneType else "a mapping"
