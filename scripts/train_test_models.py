"""Train the heads of the tests' small models on the demo's scenes, and store the tensors that changed.

python scripts/train_test_models.py [KIND ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from ultralytics.cfg import get_cfg
from ultralytics.data import build_dataloader, build_yolo_dataset
from ultralytics.data.utils import check_det_dataset
from ultralytics.utils.loss import v8DetectionLoss

from yolo_postopt.demo.scenes import SIZE, write_dataset

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.task_models import KINDS, MODEL_DIRECTORY, build_untrained, get_task

EPOCH_COUNT = 8
# Substrings of the parameter names that stay frozen in models with prompts: they are large, and need no training.
FROZEN_PATTERNS = (".reprta.", ".savpe.", ".gl.", ".2.weight")


def train_head(kind: str, data: Path) -> dict[str, np.ndarray]:
    model = build_untrained(kind)
    config = check_det_dataset(str(data))
    has_prompts = kind in ("world", "yoloe")
    initial_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.args = get_cfg(overrides={"imgsz": SIZE, "task": get_task(kind), "rect": False})
    loader = build_dataloader(build_yolo_dataset(model.args, config["train"], 4, config, mode="val"), 4, 0)
    # YOLO-World's neck differs from the demo model's, so it is trained too.
    trainable_layers = model.eval().model[10 if kind == "world" else -1 :].train()
    model.requires_grad_(False)
    model.training = True  # not train(): frozen layers keep their BatchNorm statistics
    for name, parameter in trainable_layers.named_parameters():
        is_frozen = ".dfl." in name or (has_prompts and any(pattern in name for pattern in FROZEN_PATTERNS))
        parameter.requires_grad_(not is_frozen)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT * len(loader))
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            batch["img"] = batch["img"] / 255
            optimizer.zero_grad()
            loss = v8DetectionLoss(model)(model(batch["img"]), batch) if has_prompts else model.loss(batch)
            loss[0].sum().backward()
            optimizer.step()
            scheduler.step()
    changed_tensors = {
        name: tensor for name, tensor in model.state_dict().items() if not torch.equal(tensor, initial_state[name])
    }
    return {name: tensor.half().numpy() for name, tensor in changed_tensors.items() if tensor.is_floating_point()}


if __name__ == "__main__":
    MODEL_DIRECTORY.mkdir(exist_ok=True)
    for kind in sys.argv[1:] or KINDS:
        with tempfile.TemporaryDirectory() as directory:
            data = write_dataset(Path(directory), {"train": 96, "val": 1}, task=get_task(kind))
            np.savez_compressed(MODEL_DIRECTORY / f"{kind}.npz", **train_head(kind, data))
