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


def _numeric(value: Any) -> Any:
    """pydantic alone would read true as 1, or else refuse 1e4 as a whole number."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and abs(value) < 1e300):
        raise ValueError("not a finite number")
    return value


def _text(value: Any) -> str:
    """pydantic's own text refuses file names that are not valid in this locale."""
    if not (isinstance(value, str) and value):
        raise ValueError("not text")
    return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _arguments(value: Any) -> dict[str, Any]:
    """Plain data alone, with tuples for lists, so that a saved run repeats it and it hashes."""

    def frozen(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return tuple(map(frozen, item))
        if not isinstance(item, str | numbers.Real | None):
            raise InputError("The arguments of a _target_ must be numbers, text or lists of them.")
        return _numeric(item) if isinstance(item, float) else item

    if not isinstance(value, dict | None):
        raise ValueError("not a mapping")
    return {str(key): frozen(item) for key, item in (value or {}).items() if key not in HYDRAS_OWN}


def _call(value: Any) -> dict[str, Any]:
    if value and not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError("no target")
    return _arguments(value)


HYDRAS_OWN = ("_partial_", "_convert_", "_recursive_")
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
    """The base of the dataclasses that hold settings. conf/ has the values for new runs.

    A field with a default is one that saved runs may lack: that default is how they behaved.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012


@functools.cache
def field_types(section: Any) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def is_section(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind)


def bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def dotted_keys(section: Any, prefix: str = "") -> Iterator[str]:
    for name, kind in field_types(section).items():
        yield prefix + name
        if is_section(bare(kind)):
            yield from dotted_keys(bare(kind), f"{prefix}{name}.")


_adapter = functools.cache(TypeAdapter[Any])


def check(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as a `kind`, which may be a whole section. `key` is its name in messages."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the first is the better clue.
        first = min(error.errors(), key=lambda e: e["type"] != "unexpected_keyword_argument")
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        raise cause
    for part in first["loc"]:
        if not isinstance(value, dict):
            break
        prefix = f"{key}." if key else ""
        if is_section(section := bare(kind)):
            if part not in field_types(section):
                few = len(keys := list(dotted_keys(section, prefix))) <= MOST_SUGGESTED
                otherwise = None if few else "ivme-train --cfg job lists every key."
                advice = suggest(f"{prefix}{part}", keys, otherwise)
                raise InputError(f"Unknown key {prefix}{part}. {advice}")
            kind = field_types(section)[str(part)]
        elif get_origin(section) is dict:
            kind = get_args(section)[1]
        else:
            break
        key = f"{prefix}{part}"
        if part not in value:
            raise InputError(f"{key} is missing: set it to {_describe(kind)}.")
        value = value[part]
    raise InputError(f"{key or 'A config'} must be {_describe(kind)}, not {value!r}.")


def _describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return next((a for a in reversed(args) if isinstance(a, str)), None) or _describe(args[0])
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, args))
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin is tuple:
        return f"{_describe(args[0])} or a list of such"
    return "null" if kind is NoneType else "a mapping"
