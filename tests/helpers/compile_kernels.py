"""Run as a module, this fills Numba's cache with the kernels of a study and of common presets. It imports no torch."""

from helpers.synthetic_study import run_synthetic_study
from yolo_postopt import Recipe

if __name__ == "__main__":
    run_synthetic_study()
    for preset in ("nms", "soft-nms", "wbf", "auto"):
        Recipe.load(preset)
