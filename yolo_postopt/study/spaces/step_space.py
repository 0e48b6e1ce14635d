"""The search space of steps: which methods a study tries, over which values."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import ValidationError, model_validator

from yolo_postopt.inference.export_limits import STATIC_FORMAT
from yolo_postopt.steps.base import STEP_TYPES, Domain, Range, Step
from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error
from yolo_postopt.utils.validation import Positive, StrictModel, format_validation_error, normalize_name
from yolo_postopt.utils.yaml_io import parse_yaml, read_yaml_bytes

MAX_DOMAIN_SIZE = 1_000
MAX_GRID_SIZE = 200_000
_DEFAULT_INTERVAL_COUNT = 20  # of a range without `step`
# This parameter selects a file of pretrained weights. Its default changes with the release, so a resumed study pins it.
_PRIOR_PARAMETER = "prior"
_MEMBER_WEIGHTS = Range(0.25, 2.0, 0.25, initial=1.0)
Suggest = Callable[[str, Domain], Any]  # returns the value of a parameter, given its name and domain
Point = dict[str, Any]  # a value by parameter name
StoredMethods = Mapping[str, Mapping[str, Sequence[Any]]]  # by method and parameter, every value of its domain


@dataclass(frozen=True)
class Method:
    """A named way to search one step type."""

    name: str
    step_type: type[Step]
    domains: Mapping[str, Domain]

    def restrict(self, stored_values: Mapping[str, Sequence[Any]]) -> "Method":
        """Return the method with only the stored parameters and `prior`, and each range ending at its `stored_values`.

        A range is cut only if those are its first values.
        """
        if not stored_values:
            return self
        domains = {key: domain for key, domain in self.domains.items() if key in stored_values}
        if _PRIOR_PARAMETER in stored_values:
            domains[_PRIOR_PARAMETER] = tuple(stored_values[_PRIOR_PARAMETER])
        for key, values in stored_values.items():
            domain = domains.get(key)
            if isinstance(domain, Range) and tuple(values) == list_values(domain)[: len(values)]:
                domains[key] = replace(domain, high=values[-1])
        return replace(self, domains=domains)

    def suggest_step(self, suggest: Suggest, view_count: int) -> Step:
        fixed = self.step_type.get_fixed_parameters(view_count)
        searched = {
            key: suggest(f"{self.name}.{key}", domain) for key, domain in self.domains.items() if key not in fixed
        }
        return self.step_type(**fixed, **searched)


def list_methods() -> dict[str, Method]:
    """Return all methods by name, in the order in which a study chains them."""
    return {
        name: Method(name, step_type, domains)
        for step_type in sorted(STEP_TYPES.values(), key=lambda step_type: step_type.search_order)
        for name, domains in step_type.search_spaces.items()
    }


def list_defaults() -> list[str]:
    """Return the names of the methods that a study tries by default."""
    return [name for name, method in list_methods().items() if method.step_type.is_default]


def list_values(domain: Domain) -> tuple[Any, ...]:
    if not isinstance(domain, Range):
        return domain
    count = int((domain.high - domain.low) / domain.step + 1e-9) + 1
    return tuple((domain.low + domain.step * np.arange(count)).round(8).tolist())


def _resolve_method_name(name: str) -> str:
    """Return the name of the method that `name` spells. The name of a step stands for its first method."""
    methods = list_methods()
    spellings = {normalize_name(method.step_type.name): method for method in reversed(methods.values())}
    spellings |= {normalize_name(method.name): method for method in methods.values()}
    if normalize_name(name) not in spellings:
        raise create_unknown_name_error("method", name, methods)
    return spellings[normalize_name(name)].name


class _RangeEntry(StrictModel):
    low: float
    high: float
    step: Positive | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> "_RangeEntry":
        if self.low >= self.high:
            raise PostoptError(f"low must be less than high, got low={self.low:g} and high={self.high:g}")
        if self.step and (self.high - self.low) / self.step > MAX_DOMAIN_SIZE:
            raise PostoptError(f"step={self.step:g} divides the range into more than {MAX_DOMAIN_SIZE} values")
        return self


def _parse_domain(method: Method, key: str, entry: Any) -> Domain:
    def validate_value(value: Any) -> Any:
        return getattr(method.step_type.model_validate({key: value}), normalize_name(key))

    if isinstance(entry, Mapping):
        bounds = _RangeEntry.model_validate(entry)
        step = bounds.step or (bounds.high - bounds.low) / _DEFAULT_INTERVAL_COUNT
        return Range(validate_value(bounds.low), validate_value(bounds.high), step)
    values = entry if isinstance(entry, list) else [entry]
    if not 0 < len(values) <= MAX_DOMAIN_SIZE or not all(isinstance(value, str) for value in values):
        raise PostoptError(f"{key}: expected a value, a list of 1 to {MAX_DOMAIN_SIZE} values, or low, high and step")
    if "auto" in map(normalize_name, values):
        raise PostoptError(f"{key}: 'auto' cannot be searched; list numbers")
    return tuple(dict.fromkeys(map(validate_value, values)))


def _read_methods(path: Path, known: Mapping[str, Method]) -> list[Method]:
    if not path.is_file():
        raise PostoptError(f"search-space file '{path}' does not exist")
    methods = []
    for name, entries in parse_yaml(read_yaml_bytes(path), path).items():
        try:
            method = known[_resolve_method_name(name)]
            entries = entries or {}
            method.step_type.validate_keys(entries)
            domains = {normalize_name(key): _parse_domain(method, key, entry) for key, entry in entries.items()}
        except (ValidationError, PostoptError) as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise PostoptError(f"{path}: {name}: {cause}") from None
        methods.append(Method(method.name, method.step_type, {**method.domains, **domains}))
    return methods


def _remove_sequential_methods(methods: Sequence[Method], *, are_explicit: bool) -> list[Method]:
    """Return the methods that a static graph supports. An unsupported one is an error if the user has named it."""
    unsupported = [method for method in methods if method.step_type.is_sequential]
    if unsupported and are_explicit:
        raise PostoptError(
            f"format={STATIC_FORMAT} is a static graph, which does not support the method '{unsupported[0].name}'"
        )
    return [method for method in methods if not method.step_type.is_sequential]


def _select_methods(
    *, method_names: Sequence[str] | None, path: Path | None, is_static: bool, stored: StoredMethods
) -> list[Method]:
    """Return the methods of a study, in the order in which it chains them. At least one is a suppressor."""
    known = {name: method.restrict(stored.get(name, {})) for name, method in list_methods().items()}
    selected = {name: known[name] for name in map(_resolve_method_name, stored or list_defaults())}
    if path:
        selected = {method.name: method for method in _read_methods(path, known)}
    if method_names is not None:
        selected = {name: selected.get(name, known[name]) for name in map(_resolve_method_name, method_names)}
    methods = list(selected.values())
    if is_static:
        methods = _remove_sequential_methods(methods, are_explicit=method_names is not None or path is not None)
    if not any(method.step_type.is_suppressor for method in methods):
        first_suppressor = next(method for method in known.values() if method.step_type.is_suppressor)
        methods.append(first_suppressor)
    return sorted(methods, key=lambda method: list(known).index(method.name))


@dataclass(kw_only=True)
class SearchSpace:
    """The methods of a study. A trial has exactly one of `suppressors`, followed by any of `optional_methods`."""

    suppressors: dict[str, Method]
    optional_methods: list[Method]

    @classmethod
    def load(
        cls,
        method_names: Sequence[str] | None = None,
        path: Path | None = None,
        *,
        is_static: bool = False,
        stored: StoredMethods | None = None,
    ) -> Self:
        """Return the space of `method_names`, with the ranges of the file at `path`.

        With `is_static`, there are only the methods that a static graph supports. `stored` is the `to_dict` of a
        resumed study. Its methods and ranges replace the defaults, which a release may change.
        """
        methods = _select_methods(method_names=method_names, path=path, is_static=is_static, stored=stored or {})
        return cls(
            suppressors={method.name: method for method in methods if method.step_type.is_suppressor},
            optional_methods=[method for method in methods if not method.step_type.is_suppressor],
        )

    def remove_box_moving_methods(self, *, optional: bool, suppressors: bool) -> None:
        """Remove the methods that change coordinates, among the `optional` ones and among the `suppressors`."""
        if optional:
            self.optional_methods = [method for method in self.optional_methods if not method.step_type.moves_boxes]
        if suppressors:
            self.suppressors = {name: item for name, item in self.suppressors.items() if not item.step_type.moves_boxes}

    def to_dict(self) -> dict[str, dict[str, list[Any]]]:
        """Return every value of every parameter, by method."""
        return {
            method.name: {key: list(list_values(domain)) for key, domain in method.domains.items()}
            for method in (*self.suppressors.values(), *self.optional_methods)
        }

    def suggest_steps(self, suggest: Suggest, view_count: int, *, is_single_class: bool) -> list[Step]:
        suppressor = self.suppressors[suggest("method", tuple(self.suppressors))]
        steps = [suppressor.suggest_step(suggest, view_count)]
        for method in self.optional_methods:
            has_effect = not (is_single_class and method.step_type.needs_multiple_classes)
            if has_effect and suggest(method.name, (True, False)):
                steps.append(method.suggest_step(suggest, view_count))
        return steps

    def suggest_weights(self, suggest: Suggest, members: Sequence[str]) -> dict[str, float]:
        """Return each ensemble member's weight relative to the first."""
        return {member: suggest(f"weight.{member}", _MEMBER_WEIGHTS) for member in members[1:]}

    def list_predefined_points(self) -> list[Point]:
        """Return the recipe that is good on most data, then the same without some of its optional steps."""
        optional = [method.name for method in self.optional_methods]
        unlearned = [method.name for method in reversed(self.optional_methods) if not method.step_type.fitted_fields]
        omissions = [[], *([name] for name in unlearned), unlearned, optional]
        first_suppressor = next(iter(self.suppressors))
        return [self._create_point(first_suppressor, omitted) for omitted in omissions]

    def list_suppressor_points(self) -> list[Point]:
        """Return each suppressor with and without the optional steps, so that a short study tries them all."""
        optional = [method.name for method in self.optional_methods]
        return [self._create_point(name, omitted) for omitted in ([], optional) for name in self.suppressors]

    def _create_point(self, suppressor: str, omitted: Sequence[str]) -> Point:
        point = {"method": suppressor, **_list_initial_values()}
        for method in reversed(self.optional_methods):
            if method.name in omitted:
                point[method.name] = False
            else:
                point |= method.step_type.initial_values
        return point


def _list_initial_values() -> Point:
    """Return the declared initial value of each range. It also applies where a search-space file replaces the range."""
    return {
        f"{name}.{key}": domain.initial
        for name, method in list_methods().items()
        for key, domain in method.domains.items()
        if isinstance(domain, Range) and domain.initial is not None
    }


def find_nearest_value(domain: Domain, target: Any) -> Any:
    """Return the value nearest to `target`. For None, return a range's initial value or the first choice."""
    values = list_values(domain)
    if target is None and isinstance(domain, Range):
        target = values[len(values) // 2] if domain.initial is None else domain.initial
    if target is None:
        return values[0]
    if target in values:
        return target
    return min(values, key=lambda value: abs(value - target))


def enumerate_grid(build: Callable[[Suggest], object]) -> Iterator[Point]:
    """Yield every combination of the values that `build` requests, also where a request depends on earlier values.

    Optuna's `BruteForceSampler` does this too, but takes 3 ms per trial, about as long as evaluating one.
    """
    pending: list[dict[str, Any]] = [{}]
    for count in itertools.count():
        if not pending:
            return
        if count == MAX_GRID_SIZE:
            raise PostoptError(f"the grid has more than {MAX_GRID_SIZE:,} points; narrow it with methods= or space=")
        point = pending.pop()

        def suggest(name: str, domain: Domain, point: dict[str, Any] = point) -> Any:
            if name not in point:
                first, *others = list_values(domain)
                pending.extend({**point, name: value} for value in others)
                point[name] = first
            return point[name]

        build(suggest)
        yield point
