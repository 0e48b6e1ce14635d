"""Small models of each task and family: built from Ultralytics' YAML, with the demo's weights and a stored head.

No test trains them, so no result depends on a training run. `scripts/train_test_models.py` writes the stored tensors.
"""

from pathlib import Path
from zlib import crc32

import numpy as np
import torch
from ultralytics.nn import tasks
from ultralytics.utils.torch_utils import intersect_dicts

from yolo_postopt.demo.run import WEIGHTS
from yolo_postopt.demo.scenes import NAMES, SIZE, write_dataset

MODEL_DIRECTORY = Path(__file__).with_name("models")
# By kind: the model class, its layout, and a head that replaces the layout's.
KINDS = {
    "segment": (tasks.SegmentationModel, "yolov8n-seg", None),
    "pose": (tasks.PoseModel, "yolov8n-pose", None),
    "obb": (tasks.OBBModel, "yolov8n-obb", None),
    "yolov10": (tasks.DetectionModel, "yolov8n", ["v10Detect", ["nc"]]),
    "rtdetr": (tasks.RTDETRDetectionModel, "yolov8n", ["RTDETRDecoder", ["nc", 64, 100, 4, 4, 1, 128]]),
    "world": (tasks.WorldModel, "yolov8n-worldv2", None),
    "yoloe": (tasks.YOLOEModel, "yoloe-v8n", None),
}


def get_task(kind):
    return kind if kind in ("segment", "pose", "obb") else "detect"


def build_untrained(kind):
    model_class, name, head = KINDS[kind]
    has_prompts = kind in ("world", "yoloe")  # their heads are built for 80 prompts
    layout = tasks.yaml_model_load(f"{name}.yaml") | {"scales": {"n": [0.33, 0.125, 768]}, "kpt_shape": [3, 3]}
    if head:
        layout["head"][-1][2:] = head
    torch.manual_seed(0)
    model = model_class(layout | {"nc": 80 if has_prompts else len(NAMES)}, verbose=False)
    if has_prompts:  # a part of their weights is never trained, so it must not depend on the order of initialization
        for parameter_name, parameter in model.named_parameters():
            if parameter.ndim > 1 and parameter.requires_grad:
                bound = parameter[0].numel() ** -0.5
                values = np.random.RandomState(crc32(parameter_name.encode())).uniform(-bound, bound, parameter.shape)
                parameter.data.copy_(torch.from_numpy(values))
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                torch.nn.init.zeros_(module.bias)
    demo_tensors = torch.load(WEIGHTS, weights_only=False)["model"].float().state_dict()
    model.load_state_dict(intersect_dicts(demo_tensors, model.state_dict()), strict=False)
    # The text encoders cannot be assumed at hand, so random vectors stand for the prompts.
    prompts = torch.nn.functional.normalize(
        torch.from_numpy(np.random.RandomState(0).randn(1, len(NAMES), 512)).float(), dim=-1
    )
    if kind == "world":
        model.txt_feats, model.model[-1].nc = prompts, len(NAMES)
    elif kind == "yoloe":
        model.eval().set_classes(list(NAMES), prompts)
    model.names, model.nc = dict(enumerate(NAMES)), len(NAMES)
    if kind == "pose":
        model.kpt_shape = [3, 3]
    return model


def write_model_and_data(kind, directory, scenes=24):
    """The paths of the weights and of their data."""
    data, model = write_dataset(directory, {"val": scenes, "test": scenes}, task=get_task(kind)), build_untrained(kind)
    with np.load(MODEL_DIRECTORY / f"{kind}.npz") as tensors:
        assert not model.load_state_dict({name: torch.tensor(tensors[name]) for name in tensors}, False).unexpected_keys
    torch.save({"model": model.eval(), "train_args": {"task": get_task(kind), "imgsz": SIZE}}, directory / "model.pt")
    return str(directory / "model.pt"), str(data)
