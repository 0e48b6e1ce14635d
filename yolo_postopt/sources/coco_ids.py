"""Finding the image and the category of each entry of a COCO-format file."""

import re
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from yolo_postopt.sources.coco_json import Box, Dataset, Id, Image, Result
from yolo_postopt.utils.errors import PostoptError

_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
# The form of an image's name and that of a result's name which are compared, from the most specific pair.
_COMPARED_FORMS = (("path", "path"), ("name", "name"), ("stem", "stem"), ("unprefixed_stem", "stem"))


class _NameForms(NamedTuple):
    """The forms of a file name. `unprefixed_stem` lacks the prefix that Label Studio adds."""

    path: str
    name: str
    stem: str
    unprefixed_stem: str


class _IndexById(dict[Id, int]):
    """Indices by id as a string. An integer id is converted once, on its first look-up."""

    def __missing__(self, value: Id) -> int:
        if isinstance(value, str) or str(value) not in self:
            raise KeyError(value)
        return self.setdefault(value, self[str(value)])


def find_indices(entries: Sequence[Box], key: str, ids: Sequence[Id], *, path: Path, labels: Path) -> np.ndarray:
    """Return the index in `ids` of each entry's value for `key`. 7 and "7" are one id.

    `path` is the file of `entries` and `labels` the file of `ids`, for error messages.
    """
    indices = _IndexById((str(value), index) for index, value in enumerate(ids))
    if len(indices) != len(ids):
        raise PostoptError(f"{labels} lists an {key} twice")
    values = map(attrgetter(key), entries)
    try:
        return np.fromiter(map(indices.__getitem__, values), np.int64, len(entries))
    except KeyError as error:
        raise PostoptError(f"{path}: {key} '{error.args[0]}' is not among those that {labels} lists") from None


def find_result_images(results: Sequence[Result], dataset: Dataset, *, path: Path, labels: Path) -> np.ndarray:
    """Return each result's index in `dataset.images`: by `file_name` if that identifies them all, else by id."""
    indices_by_name = _match_file_names(results, dataset.images)
    if indices_by_name:
        file_names = map(attrgetter("file_name"), results)
        return np.fromiter(map(indices_by_name.__getitem__, file_names), np.int64)
    _validate_image_ids(results, dataset.images, path=path, labels=labels)
    return find_indices(results, "image_id", [image.id for image in dataset.images], path=path, labels=labels)


def find_result_classes(results: Sequence[Result], dataset: Dataset, *, path: Path, labels: Path) -> np.ndarray:
    """Return each result's index in `dataset.categories`."""
    category_ids = [category.id for category in dataset.categories]
    if _counts_categories_from_one(results, dataset):
        category_ids = [int(category_id) + 1 for category_id in category_ids]
    return find_indices(results, "category_id", category_ids, path=path, labels=labels)


def _get_name_forms(file_name: str) -> _NameForms:
    path = PurePosixPath(file_name.replace("\\", "/"))
    return _NameForms(
        path=str(path), name=path.name, stem=path.stem, unprefixed_stem=_LABEL_STUDIO_PREFIX.sub("", path.stem)
    )


def _match_file_names(results: Sequence[Result], images: Sequence[Image]) -> dict[str | None, int] | None:
    """Return the image's index by each result's `file_name`; None unless every name identifies exactly one image."""
    if not results or results[0].file_name is None or any(image.file_name is None for image in images):
        return None
    file_names = set(map(attrgetter("file_name"), results))
    if None in file_names:
        return None
    image_forms = [_get_name_forms(str(image.file_name)) for image in images]
    result_forms = {file_name: _get_name_forms(file_name) for file_name in file_names}
    for image_form, result_form in _COMPARED_FORMS:
        indices_by_key = {getattr(forms, image_form): index for index, forms in enumerate(image_forms)}
        keys_by_name = {file_name: getattr(forms, result_form) for file_name, forms in result_forms.items()}
        are_keys_unique = len(indices_by_key) == len(images)
        if are_keys_unique and indices_by_key.keys() >= set(keys_by_name.values()):
            return {file_name: indices_by_key[key] for file_name, key in keys_by_name.items()}
    return None


def _is_stem(image_id: Id, file_name: str | None) -> bool:
    """Return whether `image_id` is the stem of `file_name`, which holds for the results of `yolo val`."""
    return _get_name_forms(file_name or "").stem.lstrip("0") == str(image_id).lstrip("0")


def _validate_image_ids(results: Sequence[Result], images: Sequence[Image], *, path: Path, labels: Path) -> None:
    """Raise `PostoptError` if the ids only repeat the results' names, and those do not identify the images."""
    if not results or results[0].file_name is None:
        return
    pairs = dict.fromkeys(map(attrgetter("image_id", "file_name"), results))
    if not all(file_name and _is_stem(image_id, file_name) for image_id, file_name in pairs):
        return
    if all(image.file_name is None or _is_stem(image.id, image.file_name) for image in images):
        return
    stem_counts = Counter(_get_name_forms(str(image.file_name)).stem for image in images)
    for _, file_name in pairs:
        count = stem_counts[_get_name_forms(file_name).stem]
        if count != 1:
            raise PostoptError(
                f"{path}: file_name '{file_name}' matches {count} images of {labels}, and image_id only repeats that "
                "name. Give each result the file_name or the image_id that its image has in the labels"
            )


def _counts_categories_from_one(results: Sequence[Result], dataset: Dataset) -> bool:
    """Return whether these are results of `yolo val`, which numbers classes from 1, for labels that start at 0."""
    listed_ids = {category.id for category in dataset.categories}
    if listed_ids != set(range(len(listed_ids))) or _has_placeholder_category(dataset):
        return False
    result_ids = set(map(attrgetter("category_id"), results))
    if not result_ids <= set(range(1, len(listed_ids) + 1)):
        return False
    pairs = set(map(attrgetter("image_id", "file_name"), results))
    return all(_is_stem(image_id, file_name) for image_id, file_name in pairs)


def _has_placeholder_category(dataset: Dataset) -> bool:
    """Return whether category 0 has no annotation, and is the background or the parent of others, as Roboflow's is."""
    parent_names = {category.supercategory for category in dataset.categories if category.id != 0} - {"", None}
    zero_name = next((category.name for category in dataset.categories if category.id == 0), None)
    is_placeholder = zero_name in parent_names or str(zero_name).strip("_").lower() == "background"
    return is_placeholder and not any(annotation.category_id == 0 for annotation in dataset.annotations)
