"""Train the demo's model from scratch on the demo's scenes: `python scripts/train_demo_model.py`."""

import tempfile
from pathlib import Path

import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import yaml_model_load
from ultralytics.utils import YAML

from yolo_postopt.demo import scenes

OUTPUT_PATH = Path(scenes.__file__).with_name("seeds.pt")
TRAINING_SEED = 1_000_003  # the demo uses seed 0, so none of its scenes is in the training set


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        data = scenes.write_dataset(directory, {"train": 640, "val": 32}, seed=TRAINING_SEED)
        architecture = yaml_model_load("yolov8n.yaml")
        # YOLOv8n at half its width, to stay under 2 MB.
        YAML.save(directory / "seeds.yaml", {**architecture, "scales": {"n": [0.33, 0.125, 768]}})
        model = YOLO(directory / "seeds.yaml")
        model.train(
            data=data,
            imgsz=scenes.SIZE,
            epochs=18,
            batch=16,
            nbs=16,
            optimizer="AdamW",
            lr0=0.004,
            warmup_epochs=1,
            warmup_bias_lr=0.0,
            mosaic=0.0,
            scale=0.2,
            hsv_h=0.0,
            hsv_s=0.1,
            hsv_v=0.1,
            flipud=0.5,
            val=False,
            plots=False,
            cache=True,
            project=directory,
            device="cpu",
        )
        # Only the network is kept: a full checkpoint also contains the paths of the training run.
        network = torch.load(model.trainer.last, weights_only=False)["model"]
        network.args = {"task": "detect", "imgsz": scenes.SIZE}
        network.yaml["yaml_file"] = "seeds.yaml"
        torch.save({"model": network, "train_args": network.args}, OUTPUT_PATH)


if __name__ == "__main__":
    main()
