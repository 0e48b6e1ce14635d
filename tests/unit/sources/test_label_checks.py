"""Whether the data's classes belong to the model."""

from yolo_postopt.sources.label_checks import validate_class_names


def test_validate_class_names_accepts_different_spelling():
    assert validate_class_names(["Rolled-in scale", "dent"], ["rolled_in_scale", "dents"], [0, 1])
    assert validate_class_names(["person", "bicycle", "car"], ["person", "bicycle"], [0, 1])
    assert not validate_class_names(["0", "1"], ["1", "0"], [0, 1])
