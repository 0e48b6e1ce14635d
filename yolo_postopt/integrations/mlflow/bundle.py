"""The data directory of a logged model: the weights, the recipe, and the members of an ensemble."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolo_postopt.integrations.ultralytics.versions import require_ultralytics
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.utils.errors import PostoptError

# These names are a stored format. MLflow copies the bundle to `data/` in the model.
BUNDLE_PATH = "data/yolo"
RECIPE_FILE = "recipe.yaml"
MEMBER_DIRECTORY = "members"


@dataclass(frozen=True, kw_only=True)
class ModelBundle:
    """A temporary copy of a study's weights.

    Attributes:
        members: By the resolved path of each ensemble member, its copy.
        names: The model's class names, or None for an export.
        runtimes: The distributions, other than torch, that can run `weights`.
    """

    directory: Path
    weights: Path
    members: Mapping[Path, Path]
    task: str
    names: tuple[str, ...] | None
    runtimes: Sequence[str]

    def add_recipe(self, recipe: RecipeConfig) -> None:
        """Save `recipe` with paths into the bundle, and remove the members that it does not use."""
        if None not in (self.names, recipe.names) and self.names != recipe.names:
            raise PostoptError("the model's class names differ from the recipe's; pass the tuned model as model=")
        used_members = {Path(view.model).resolve() for view in recipe.views if view.model}
        if unknown_members := used_members - self.members.keys():
            raise PostoptError(
                f"the recipe's ensemble member '{min(unknown_members)}' is not one of the study's models"
            )
        for path in self.members.keys() - used_members:
            shutil.rmtree(self.members[path].parent)
        bundled_recipe = recipe.map_model_paths(lambda path: str(self.members[Path(path).resolve()]))
        bundled_recipe.save(self.directory / RECIPE_FILE)


@contextmanager
def create_bundle(models: Sequence[Any], task: str | None, fingerprint: str) -> Iterator[ModelBundle]:
    """Copy the main model and any ensemble members, or raise `PostoptError` if they do not have `fingerprint`."""
    with require_ultralytics():
        from yolo_postopt.integrations.ultralytics.model import loading, weights

    model = loading.load_model(models[0], task)
    members = loading.resolve_member_paths(models[1:])
    actual_fingerprint = loading.compute_model_fingerprint(model, members)
    if actual_fingerprint != fingerprint:
        model_names = ",".join(map(str, [model.model_name, *members]))
        raise PostoptError(
            f"model={model_names} does not have the weights that were tuned: its fingerprint is {actual_fingerprint}, "
            f"and the study's is {fingerprint}. Pass the tuned model as model="
        )
    with tempfile.TemporaryDirectory() as temporary_root:
        directory = Path(temporary_root, Path(BUNDLE_PATH).name).resolve()
        weights_path = weights.save_weights(model, directory / "weights")
        member_copies = {}
        for number, member in enumerate(members, 2):  # the main model is number 1
            member_copies[member] = directory / MEMBER_DIRECTORY / str(number) / member.name
            weights.save_member(member, member_copies[member])
        yield ModelBundle(
            directory=directory,
            weights=weights_path,
            members=member_copies,
            task=model.task,
            names=weights.get_class_names(model),
            runtimes=weights.list_runtimes(weights_path),
        )
