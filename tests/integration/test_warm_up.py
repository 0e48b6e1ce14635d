"""`Recipe.load` loads the kernels, which only a new process shows."""

import sys

from yolo_postopt import Recipe

SCRIPT = """
import gc, numba, numpy as np
from yolo_postopt import Recipe

def count_loaded_kernels():
    return sum(len(item.signatures) for item in gc.get_objects() if type(item) is numba.core.registry.CPUDispatcher)

recipe, rng = Recipe.load("recipe.yaml"), np.random.default_rng(0)
loaded_count = count_loaded_kernels()
outputs = [np.vstack([rng.uniform(8, 56, (4, 300)), rng.random((2, 300)) ** 9]) for _ in range(3)]
detections = recipe.apply(outputs, image_shape=(64, 96))
print(loaded_count > 0, set(detections.classes.tolist()), count_loaded_kernels() - loaded_count)
"""


def test_first_apply_loads_no_kernel(command):
    steps, views = ["soft_nms", "vote", "refine", "inter_class_nms"], [{"tile": {"size": 64}}]
    Recipe(steps=steps, views=views, input={"imgsz": 64}, names=["a", "b"], untuned_classes=["a"], conf=0.1).save(
        "recipe.yaml"
    )
    assert command(sys.executable, "-c", SCRIPT).stdout.splitlines()[-1] == "True {0, 1} 0"
