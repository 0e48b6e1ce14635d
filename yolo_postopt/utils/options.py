"""Options as dataclasses: one definition for validation, the Python signature, the docstring and `--help`."""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar, dataclass_transform, get_args, get_type_hints

import pydantic
from typing_extensions import Doc

from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error
from yolo_postopt.utils.validation import format_validation_error

_Parameters = ParamSpec("_Parameters")
_Options = TypeVar("_Options", bound="Options")
_Result = TypeVar("_Result")
_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True)
_DOCSTRING_WRAPPER = textwrap.TextWrapper(116, initial_indent=" " * 4, subsequent_indent=" " * 8)


class Option(NamedTuple):
    """One field of an `Options` class. `metadata` is the rest of its `Annotated` type."""

    parameter: inspect.Parameter
    description: str
    metadata: tuple[object, ...]


@dataclass_transform(frozen_default=True)
class Options:
    """The base of frozen, validated dataclasses. Each field is `Annotated` with a `Doc`."""

    def __init_subclass__(cls) -> None:
        pydantic.dataclasses.dataclass(cls, frozen=True, config=_CONFIG)

    @classmethod
    @functools.cache
    def list_options(cls) -> dict[str, Option]:
        """Return the fields in the order of the signature: positional ones, then by class from the most derived."""
        hints, options = get_type_hints(cls, include_extras=True), {}
        fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        names = [name for base in cls.__mro__ for name in inspect.get_annotations(base) if name in fields]
        for field in sorted(map(fields.__getitem__, dict.fromkeys(names)), key=lambda field: field.kw_only is True):
            annotation, *metadata = get_args(hints[field.name])
            parameter = inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default,
                annotation=annotation,
            )
            description = next(item.documentation for item in metadata if isinstance(item, Doc))
            options[field.name] = Option(parameter, description, tuple(metadata))
        return options

    @classmethod
    def resolve_unknown_arguments(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `arguments`, of which some are not fields, with any alternative spellings replaced."""
        return arguments

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate `arguments`. An empty string, or None where that is not a valid value, selects the default.

        Raises:
            PostoptError: If an argument is unknown, missing or invalid.
        """
        options = cls.list_options()
        if arguments.keys() - options.keys():
            arguments = cls.resolve_unknown_arguments(arguments)
        values = {}
        for name, value in arguments.items():
            if name not in options:
                raise create_unknown_name_error("argument", name, options)
            accepts_none = type(None) in get_args(options[name].parameter.annotation)
            if (value is not None or accepts_none) and not (isinstance(value, str) and not value):
                values[name] = value
        for name, option in options.items():
            if option.parameter.default is inspect.Parameter.empty and name not in values:
                raise PostoptError(f"the argument {name}= is required")
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            raise PostoptError(format_validation_error(error)) from None

    def list_changed_options(self, names: Sequence[str]) -> list[str]:
        """Return those of `names` whose value is not the default."""
        return [name for name in names if getattr(self, name) != self.list_options()[name].parameter.default]


def _format_help(command: str, summary: str, options: Mapping[str, Option]) -> str:
    lines = [f"Usage: yolo-postopt {command} KEY=VALUE ...", "", summary, ""]
    for name, option in options.items():
        default = option.parameter.default
        suffix = " (required)" if default is inspect.Parameter.empty else "" if default is None else default
        lines.append(
            textwrap.fill(
                option.description, 100, initial_indent=f"  {name}={suffix}".ljust(27), subsequent_indent=" " * 27
            )
        )
    return "\n".join(lines) + "\n"


def accept_options(
    options_type: Callable[_Parameters, _Options],
) -> Callable[[Callable[[_Options], _Result]], Callable[_Parameters, _Result]]:
    """Turn a function of an `Options` object into one with a parameter per option.

    Type checkers, `inspect.signature` and `help` all see those parameters. `format_help()` on the result
    returns the text of `--help`.
    """
    options_class: Any = options_type
    options: dict[str, Option] = options_class.list_options()
    signature = inspect.Signature([option.parameter for option in options.values()])
    positional_names = [name for name, item in signature.parameters.items() if item.kind is not item.KEYWORD_ONLY]

    def decorate(function: Callable[[_Options], _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def call_with_options(*args: Any, **kwargs: Any) -> _Result:
            if len(args) > len(positional_names) or kwargs.keys() & positional_names[: len(args)]:
                signature.bind(*args, **kwargs)  # raises the usual TypeError
            return function(options_class.parse(dict(zip(positional_names, args, strict=False)) | kwargs))

        entries = (_DOCSTRING_WRAPPER.fill(f"{name}: {option.description}") for name, option in options.items())
        summary, separator, sections = (inspect.getdoc(function) or "").partition("\n\nReturns:")
        wrapper: Any = call_with_options
        wrapper.__doc__ = f"{summary}\n\nArgs:\n" + "\n".join(entries) + separator + sections
        wrapper.__signature__ = signature.replace(return_annotation=inspect.signature(function).return_annotation)
        wrapper.format_help = functools.partial(_format_help, function.__name__, summary, options)
        return call_with_options

    return decorate
