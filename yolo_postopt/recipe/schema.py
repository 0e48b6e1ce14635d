"""The recipe's schema, and reading and writing it."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from yolo_postopt.recipe import integrity
from yolo_postopt.recipe.comments import TITLE, format_with_comments
from yolo_postopt.recipe.origin import Origin
from yolo_postopt.recipe.presets import locate_recipe
from yolo_postopt.recipe.trust import Trust
from yolo_postopt.recipe.views import CanvasView, InputConfig, View
from yolo_postopt.steps.base import AnyStep, Fallback
from yolo_postopt.steps.nms import Nms
from yolo_postopt.structures.class_map import ClassNames
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike, write_atomically
from yolo_postopt.utils.validation import Fraction, Name, StrictModel, format_validation_error, normalize_name
from yolo_postopt.utils.yaml_io import MAX_YAML_BYTES, parse_yaml, read_yaml_bytes

FORMAT_VERSION = 1
MAX_STEP_COUNT = 16
MAX_VIEW_COUNT = 64
_DEFAULT_INPUT = InputConfig()
_ULTRALYTICS_FALLBACK = Fallback((Nms(iou="auto", stock=True),), DEFAULT_CONF)


def _validate_version(version: int) -> int:
    if version != FORMAT_VERSION:
        raise PostoptError(f"this release reads format {FORMAT_VERSION}, not {version}; upgrade yolo-postopt")
    return version


class RecipeConfig(StrictModel):
    """The data of a recipe. Its public subclass `Recipe` adds the methods that run it."""

    version: Annotated[int, AfterValidator(_validate_version)] = FORMAT_VERSION
    input: InputConfig | None = None
    views: Annotated[tuple[View, ...], Field(max_length=MAX_VIEW_COUNT)] = ()
    steps: Annotated[tuple[AnyStep, ...], Field(max_length=MAX_STEP_COUNT)]
    trust: Trust | None = None
    untuned_classes: ClassNames = ()
    conf: Fraction | None = None
    class_conf: dict[Name, Fraction] = Field(default_factory=dict)
    image_conf: Fraction | None = None
    max_det: Annotated[int, Field(ge=1)] | None = None
    names: ClassNames | None = None
    allow_infeasible: bool = False
    origin: Origin | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _verify_integrity(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(values, Mapping):
            return validate(values)
        values, checksum = integrity.split_integrity_keys(values)
        recipe = validate(values)
        if checksum is not None:
            integrity.validate_checksum(checksum, recipe._compute_checksum())
        return recipe

    @classmethod
    def validate_keys(cls, values: Any) -> None:
        """Validate the version and then the keys, because a later format has keys that this release does not know."""
        for key, value in values.items():
            if normalize_name(key) == "version" and str(value).isdecimal():
                _validate_version(int(value))
        super().validate_keys(values)

    @classmethod
    def load(cls, source: Self | PathLike) -> Self:
        """Load a recipe from a preset's name, a path or an MLflow URI. An instance of `cls` is returned unchanged."""
        if isinstance(source, cls):
            return source
        if not isinstance(source, str | os.PathLike):
            raise PostoptError(
                f"postprocess must be a preset's name, a recipe file, an MLflow URI or a Recipe, got {source!r}"
            )
        path = locate_recipe(source)
        return cls._parse(read_yaml_bytes(path), path.absolute())

    @classmethod
    @lru_cache(maxsize=32)
    def _parse(cls, content: bytes, path: Path) -> Self:
        """Return the recipe in the file `content`, with the paths of ensemble members made absolute.

        The cache is keyed by content, because predict loads its recipe for every frame and must see an edit at once.
        """
        values = parse_yaml(content, path)
        try:
            recipe = cls.model_validate(values)
        except ValidationError as error:
            raise PostoptError(f"{path}: {format_validation_error(error)}") from None
        # A file of release 0.2.0 has no checksum, but its last keys are always `names` and `origin`.
        has_last_keys = recipe.is_tuned or recipe.origin or integrity.END_KEY in values
        has_title = TITLE.encode() in content.partition(b"\n")[0]
        if recipe._has_study_input and has_title and not has_last_keys:
            raise PostoptError(f"{path}: {integrity.TRUNCATION_MESSAGE}")
        return recipe.map_model_paths(lambda model_path: os.path.normpath(path.resolve().parent / model_path))

    def save(self, path: PathLike) -> None:
        """Write the recipe atomically, as YAML with comments.

        Args:
            path: The file to write. The paths of ensemble members are stored relative to it.

        Raises:
            PostoptError: If the file would exceed the size that `load` accepts.
        """
        path = Path(path)
        text = self.map_model_paths(lambda model_path: _make_relative(model_path, path.resolve().parent)).to_yaml()
        size = len(text.encode())
        if size > MAX_YAML_BYTES:
            raise PostoptError(f"{path}: the recipe has {size:,} bytes, above the limit of {MAX_YAML_BYTES:,}")
        write_atomically(path, text)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults, as JSON values."""
        values = self.model_dump(mode="json", exclude_defaults=True)
        if self.input and self.input.imgsz:
            height, width = self.input.imgsz
            values["input"] |= {"imgsz": height if height == width else [height, width], "pad": self.input.pad}
        return {"version": self.version, **values}

    def to_yaml(self) -> str:
        """Return `to_dict` as YAML, with a comment on each key and each step. A tuned recipe gets a checksum."""
        values = self.to_dict()
        if self.is_tuned or self._has_study_input:
            values = integrity.add_integrity_keys(values, self._compute_checksum())
        return format_with_comments(values, [step.summary for step in self.steps], is_deployable=self.is_deployable)

    def _compute_checksum(self) -> str:
        """Return the digest of what a study has fitted: the `fitted_fields` of the steps, and `trust`."""
        fitted_steps = []
        for step in self.steps:
            fitted_values = step.model_dump(mode="json", include=set(step.fitted_fields), exclude_defaults=True)
            if fitted_values:
                fitted_steps.append(fitted_values)
        trust = self.trust.model_dump(mode="json", exclude_defaults=True) if self.trust else None
        return integrity.compute_digest([fitted_steps, trust])

    def compute_behavior_digest(self) -> str:
        """Return a digest of all keys that affect the boxes. Ensemble members count by their file names."""
        portable = self.replace(origin=None, allow_infeasible=False).map_model_paths(lambda path: Path(path).name)
        return integrity.compute_digest(portable.to_dict())

    def replace(self, **fields: Any) -> Self:
        """Return a copy with these fields replaced.

        Raises:
            PostoptError: If the result is not a valid recipe.
        """
        try:
            return type(self)(**vars(self) | fields)
        except ValidationError as error:
            raise PostoptError(format_validation_error(error)) from None

    def replace_input(self, **fields: Any) -> Self:
        """Return a copy with these keys of `input` replaced."""
        return self.replace(input=vars(self.input_config) | fields)

    def replace_conf(self, conf: float | None) -> Self:
        """Return a copy in which `conf`, unless it is None, replaces all thresholds and limits `image_conf`."""
        if conf is None:
            return self
        image_conf = self.image_conf
        if image_conf:
            image_conf = min(image_conf, conf)
        return self.replace(conf=conf, class_conf={}, image_conf=image_conf)

    def map_model_paths(self, convert: Callable[[str], str]) -> Self:
        """Return a copy with `convert` applied to the path of each ensemble member."""
        views = [view.model_copy(update={"model": convert(view.model)}) if view.model else view for view in self.views]
        return self.replace(views=views)

    def resolve_views(self) -> tuple[View, ...]:
        """Return at least one view, with `input.pad` in each that has no `pad` of its own."""
        config = self.input_config
        views = []
        for view in self.views or (View(),):
            if view.pad is None and config.pad:
                view = view.model_copy(update={"pad": config.pad})
            views.append(view if config.rect else CanvasView.from_view(view))
        return tuple(views)

    @property
    def input_config(self) -> InputConfig:
        """`input`, or its defaults."""
        return self.input or _DEFAULT_INPUT

    @property
    def has_fixed_input(self) -> bool:
        """Whether the recipe preprocesses images itself, so that val and predict give the network the same pixels."""
        return self.input is not None or bool(self.views)

    @property
    def is_tuned(self) -> bool:
        """Whether a study wrote it for one particular model."""
        return self.names is not None

    @property
    def _has_study_input(self) -> bool:
        """Whether `input` has all the keys that a study records about its model."""
        config = self.input_config
        return None not in (config.channels, config.nms_free, config.size_reference)

    @property
    def is_deployable(self) -> bool:
        """Whether its study, if any, met the constraints, or `allow_infeasible` waives that."""
        return self.allow_infeasible or self.origin is None or self.origin.verdict != "infeasible"

    @property
    def is_ultralytics_nms(self) -> bool:
        """Whether its only step is Ultralytics' NMS."""
        return len(self.steps) == 1 and self.steps[0].is_ultralytics_nms

    @property
    def reproduces_ultralytics(self) -> bool:
        """Whether its output must equal Ultralytics' exactly, which needs the boxes in the network's own pixels."""
        return self.is_ultralytics_nms and not self.has_fixed_input

    @property
    def fallback(self) -> Fallback:
        """The steps and the threshold of `untuned_classes`."""
        for step in self.steps:
            fallback = step.get_fallback()
            if fallback:
                return fallback
        return _ULTRALYTICS_FALLBACK

    def find_size_dependent_part(self) -> str | None:
        """Return the first part whose output depends on `Candidates.image_sizes`, as the subject of a sentence."""
        for step in self.steps:
            if step.needs_image_size:
                return f"the step {step.name}"
        return "the key 'trust'" if self.trust else None

    @property
    def has_thresholds(self) -> bool:
        """Whether it has any confidence threshold."""
        return self.conf is not None or bool(self.class_conf)

    def __hash__(self) -> int:
        return hash((self.conf, self.views, tuple(step.name for step in self.steps)))


def _make_relative(path: str, directory: Path) -> str:
    try:
        return Path(os.path.relpath(path, directory)).as_posix()
    except ValueError:  # Windows has no relative path to another drive
        return Path(path).absolute().as_posix()
