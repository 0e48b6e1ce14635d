"""Fill Numba's cache with the kernels of a study and of common presets, without torch or an installed package."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main():
    sys.path += [str(ROOT), str(ROOT / "tests")]
    from helpers.synthetic_study import run_synthetic_study

    from yolo_postopt import Recipe

    with tempfile.TemporaryDirectory() as directory:
        # A study records the package's version, which it reads from the metadata of an installation.
        metadata_path = Path(directory, "yolo_postopt-0.dist-info", "METADATA")
        metadata_path.parent.mkdir()
        metadata_path.write_text("Name: yolo-postopt\nVersion: 0\n")
        sys.path.append(directory)
        run_synthetic_study()
        for preset in ("nms", "soft-nms", "wbf", "auto"):
            Recipe.load(preset)


if __name__ == "__main__":
    main()
