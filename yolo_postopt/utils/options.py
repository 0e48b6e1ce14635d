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
_HELP_WIDTH = 100
_HELP_INDENT = 27  # the column at which `--help` starts each description


class Option(NamedTuple):
    """One field of an `Options` class. `metadata` is the rest of its `Annotated` type."""

    parameter: inspect.Parameter
    description: str
    metadata: tuple[object, ...]

    @property
    def is_required(self) -> bool:
        return self.parameter.default is inspect.Parameter.empty

    def selects_default(self, value: object) -> bool:
        """Return whether `value` stands for the default: an empty string, or None where that is not a valid value."""
        if value is None:
            return type(None) not in get_args(self.parameter.annotation)
        return isinstance(value, str) and not value


def _create_option(field: dataclasses.Field[Any], type_hint: Any) -> Option:
    """Return the option for a dataclass field, whose `type_hint` is `Annotated` with a `Doc`."""
    annotation, *metadata = get_args(type_hint)
    parameter = inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default,
        annotation=annotation,
    )
    description = next(item.documentation for item in metadata if isinstance(item, Doc))
    return Option(parameter, description, tuple(metadata))


@dataclass_transform(frozen_default=True)
class Options:
    """The base of frozen, validated dataclasses. Each field is `Annotated` with a `Doc`."""

    def __init_subclass__(cls) -> None:
        pydantic.dataclasses.dataclass(cls, frozen=True, config=_CONFIG)

    @classmethod
    @functools.cache
    def list_options(cls) -> dict[str, Option]:
        """Return the fields in the order of the signature: positional ones, then by class from the most derived."""
        type_hints = get_type_hints(cls, include_extras=True)
        fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        names = dict.fromkeys(name for base in cls.__mro__ for name in inspect.get_annotations(base) if name in fields)
        ordered_names = sorted(names, key=lambda name: fields[name].kw_only is True)
        return {name: _create_option(fields[name], type_hints[name]) for name in ordered_names}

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
            if not options[name].selects_default(value):
                values[name] = value
        for name, option in options.items():
            if option.is_required and name not in values:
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
        usage = f"  {name}={_format_default(option)}".ljust(_HELP_INDENT)
        lines.append(
            textwrap.fill(option.description, _HELP_WIDTH, initial_indent=usage, subsequent_indent=" " * _HELP_INDENT)
        )
    return "\n".join(lines) + "\n"


def _format_default(option: Option) -> str:
    if option.is_required:
        return " (required)"
    default = option.parameter.default
    return "" if default is None else f"{default}"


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
            arguments = dict(zip(positional_names, args, strict=False)) | kwargs
            return function(options_class.parse(arguments))

        entries = (_DOCSTRING_WRAPPER.fill(f"{name}: {option.description}") for name, option in options.items())
        summary, separator, sections = (inspect.getdoc(function) or "").partition("\n\nReturns:")
        wrapper: Any = call_with_options
        arguments_section = "\n\nArgs:\n" + "\n".join(entries) if options else ""
        wrapper.__doc__ = summary + arguments_section + separator + sections
        wrapper.__signature__ = signature.replace(return_annotation=inspect.signature(function).return_annotation)
        wrapper.format_help = functools.partial(_format_help, function.__name__, summary, options)
        return call_with_options

    return decorate
