"""The declarations of the operations, and their implementations in the two back ends."""

import inspect
import pkgutil
from importlib import import_module

import pytest

import yolo_postopt.ops.torch
from yolo_postopt import ops

NUMBA_ONLY_OPERATIONS = {"measure_images", "measure_sizes", "merge_truncated_boxes", "score_images", "sort_by_score"}


def find_operations():
    modules = [import_module(f"{ops.__name__}.{module.name}") for module in pkgutil.iter_modules(ops.__path__)]
    return {name: value for module in modules for name, value in vars(module).items() if hasattr(value, "registry")}


def list_parameters(function):
    return [(item.name, item.kind, item.default) for item in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize(("name", "operation"), find_operations().items())
def test_operation_has_implementation_with_declared_parameters_in_each_back_end(name, operation):
    implementations = [function for key, function in operation.registry.items() if key is not object]
    expected_packages = [ops.numba.__name__]
    if name not in NUMBA_ONLY_OPERATIONS:
        expected_packages.append(yolo_postopt.ops.torch.__name__)
    assert [function.__module__.rpartition(".")[0] for function in implementations] == expected_packages
    for function in implementations:
        assert list_parameters(function) == list_parameters(operation)
