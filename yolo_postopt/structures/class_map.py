"""The mapping between class names and class ids, and tables with one row per class id."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error
from yolo_postopt.utils.validation import Name, parse_list

MAX_CLASS_NAMES = 5_000
ClassNames = Annotated[tuple[Name, ...], Field(max_length=MAX_CLASS_NAMES)]


class ClassMap:
    """A model's classes. `names` is None if only their ids are known."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = names
        self._ids_by_name: dict[str, list[int]] = {}
        for class_id, name in enumerate(names or ()):
            self._ids_by_name.setdefault(name, []).append(class_id)

    def get_id(self, key: str) -> int:
        """Return the id of the class that `key` refers to: by name if there is such a class, else by id."""
        class_ids = self._ids_by_name.get(key, [])
        if len(class_ids) > 1:
            raise PostoptError(f"classes {class_ids} are all named '{key}': refer to them by id")
        if class_ids:
            return class_ids[0]
        if key.isdecimal() and int(key) < (MAX_CLASS_NAMES if self.names is None else len(self.names)):
            return int(key)
        if self.names is None:
            raise PostoptError(f"the recipe names the class '{key}': pass the model's names=, or use its id")
        raise create_unknown_name_error("class", key, self.names)

    def get_key(self, class_id: int) -> str:
        """Return the key that refers to a class in a recipe: its name, or its id if the name is ambiguous."""
        name = None if self.names is None else self.names[class_id]
        if name is not None and name != "default" and len(self._ids_by_name[name]) == 1:
            return name
        digits = str(class_id)
        while digits in self._ids_by_name:  # another class has this id as its name, and names match first
            digits = f"0{digits}"
        return digits

    def resolve_selection(self, selection: Any) -> list[int]:
        """Return the ids for `classes=`, which is one or several ids or names. An integer is always an id."""
        if isinstance(selection, str):
            selection = [selection] if selection in self._ids_by_name else parse_list(selection)
        entries = np.atleast_1d(np.array(selection, object)).tolist()
        class_ids = [self.get_id(entry) if isinstance(entry, str) else int(entry) for entry in entries]
        for class_id in class_ids:
            if self.names is not None and not 0 <= class_id < len(self.names):
                raise PostoptError(
                    f"classes={class_id} is not a class of this model: its ids are 0 to {len(self.names) - 1}"
                )
        return class_ids

    def build_table(self, per_class: Mapping[str, Any], default: Any, dtype: type = np.float32) -> np.ndarray:
        """Return the class table for values by class key. The key `default` replaces the argument `default`."""
        by_id = {self.get_id(key): value for key, value in per_class.items() if key != "default"}
        return build_class_table(by_id, per_class.get("default", default), dtype)


def build_class_table(by_id: Mapping[int, Any], default: Any, dtype: type = np.float32) -> np.ndarray:
    """Return a class table: an array indexed by class id, whose last row applies to all further ids."""
    table = np.empty((max(by_id, default=-1) + 2, *np.shape(default)), dtype)
    table[:] = default
    for class_id, value in by_id.items():
        table[class_id] = value
    return table


def look_up_classes(table: np.ndarray, class_ids: Any) -> np.ndarray:
    """Return the row of a class table for each of `class_ids`."""
    return table.take(class_ids, 0, mode="clip")
