"""The pydantic base model, value types and error messages that recipes and options share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error

_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_DECIMAL_COMMA_HINT = "Write decimals with a point, not a comma."


def normalize_name(name: object) -> str:
    """Return the canonical spelling, in which `Soft-NMS` equals `soft_nms`."""
    return str(name).strip().lower().replace("-", "_")


def parse_list(value: Any) -> Any:
    """Split `a,b` or `[a, b]`, as typed on a command line. A value that is not a string is returned unchanged."""
    if not isinstance(value, str):
        return value
    return [item.strip(" '\"") for item in value.strip("[]").split(",")]


def parse_path_list(value: Any) -> list[Any]:
    """Return one or several paths or objects as a list. An existing file whose name has a comma is not split."""
    if isinstance(value, str | os.PathLike) and not Path(value).exists():
        return parse_list(str(value))
    return list(value) if isinstance(value, list | tuple) else [value]


Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
CaseInsensitive = BeforeValidator(normalize_name)


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys and normalizes the spelling of known ones."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, values: Any) -> Any:
        if values is None or values in _YAML_NULLS:
            return {}
        if not isinstance(values, Mapping):
            return values
        cls.validate_keys(values)
        return {
            normalize_name(key): value
            for key, value in values.items()
            if not (isinstance(value, str) and value in _YAML_NULLS)
        }

    @classmethod
    def validate_keys(cls, values: Any) -> None:
        """Raise `PostoptError` unless `values` is a mapping whose keys are distinct fields of this model."""
        if not isinstance(values, Mapping):
            raise PostoptError("expected 'key: value' pairs")
        names = set()
        for key in values:
            name = normalize_name(key)
            if name.isdigit():  # YAML parses `{iou: 0,5}` as two keys
                raise PostoptError(f"'{key}' is not a key. {_DECIMAL_COMMA_HINT}")
            if name not in cls.model_fields:
                raise create_unknown_name_error("key", key, cls.model_fields)
            if name in names:
                raise PostoptError(f"duplicate key '{key}'")
            names.add(name)


def format_validation_error(error: ValidationError) -> str:
    """Return the first error as one line: its location, its cause, and a hint for common mistakes."""
    details = error.errors()[0]
    value = details["input"]
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "too_long":
        message = f"at most {details['ctx']['max_length']:,} entries are allowed"
    elif details["type"] != "value_error" and isinstance(value, str | int | float):
        message = f"{message}, got '{str(value)[:60]}'."
        if details["type"] == "float_parsing" and ("," in str(value) or value == ""):
            message += f" {_DECIMAL_COMMA_HINT}"
        elif details["type"] == "less_than_equal" and details["ctx"]["le"] == 1 and float(value) <= 100:
            message += f" If that is a percentage, write {float(value) / 100:g}."
    location = ".".join(map(str, details["loc"]))
    return f"{location}: {message}" if location else message
