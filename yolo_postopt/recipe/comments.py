"""The comments of a saved recipe."""

from collections.abc import Mapping, Sequence
from typing import Any

from yolo_postopt.utils.yaml_io import format_yaml

TITLE = "A yolo-postopt recipe."
_INFEASIBLE_HEADER = f"{TITLE} Do not deploy it: its study could not guarantee the constraints under 'origin'."
_KEY_COMMENTS = {
    "version": f"{TITLE} Use it with: yolo predict model=MODEL source=SOURCE postprocess=THIS_FILE",
    "checksum": "Covers what the study has fitted, so that a damaged file is refused. Thresholds may be edited.",
    "allow_infeasible": "The recipe may be deployed although its study could not guarantee the constraints.",
    "end": "A file without this line is incomplete.",
    "input": "How images are resized and padded, and how the network's output is read. Thresholds depend on these.",
    "views": "One forward pass per entry. The steps receive the candidates of all of them.",
    "steps": "These run in order on the candidate boxes of each image.",
    "trust": "Which sizes, crowds and classes the labels covered. Elsewhere the tuning fades out. Do not edit.",
    "untuned_classes": "These classes had too few labels to tune. They get Ultralytics' NMS, or with refine its prior.",
    "conf": "After the steps, a box is reported if its score is above this threshold.",
    "class_conf": "Thresholds that replace conf for single classes. Lower finds more objects and more false positives.",
    "image_conf": "An image gets no box unless the network's own best score in it is above this, as with stock NMS.",
    "max_det": "The maximum number of boxes per image.",
    "names": "The classes of the model that the recipe was tuned for. A model with other classes is rejected.",
    "origin": "What the recipe was tuned on and for, and what to expect of it. Only `yolo-postopt check` tests these.",
}


def format_with_comments(recipe: Mapping[str, Any], step_summaries: Sequence[str], *, is_deployable: bool) -> str:
    """Return the YAML of a serialized recipe, with a comment above each key and each step."""
    comments = _KEY_COMMENTS if is_deployable else _KEY_COMMENTS | {"version": _INFEASIBLE_HEADER}
    sections = []
    for key, value in recipe.items():
        has_steps = key == "steps" and value
        text = _format_steps(value, step_summaries) if has_steps else format_yaml({key: value})
        sections.append(f"# {comments[key]}\n{text}")
    return "\n".join(sections)


def _format_steps(steps: Sequence[Any], summaries: Sequence[str]) -> str:
    """Return the YAML of the key `steps`, with each step's summary as a comment above it."""
    header = "steps:\n"
    entries = []
    for step, summary in zip(steps, summaries, strict=True):
        entry = format_yaml({"steps": [step]}).removeprefix(header)
        entries.append(f"  # {summary}\n{entry}")
    return header + "".join(entries)
