"""Appending the post-processor to an exported network.

The two are converted separately, so that the post-processor keeps 32 bits whatever the network's precision.
"""

import io
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.jit import _serialization, _trace

from yolo_postopt.graph.postprocessor import GraphPostprocessor
from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.graph.views import NetworkOutput
from yolo_postopt.utils.attributes import override_attribute

MIN_OPSET = 13
_OPENVINO_OPSET = 17
# The names of the graph's input, of the network's output within the graph, and of the graph's output.
_IMAGES = "images"
_RAW_OUTPUT = "raw_output"
_OUTPUT = "output0"
Example = tuple[Tensor, Tensor]  # an input of the network, and its raw output


@contextmanager
def ignore_tracer_warnings() -> Iterator[None]:
    """Suppress all warnings within the block.

    The tracer warns that torch deprecates it, and about every value that becomes a constant. The check of an export
    detects a wrong constant.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def convert_to_onnx(postprocessor: GraphPostprocessor, example: Example, opset: int) -> Any:
    """Return the `onnx.ModelProto` of the post-processor alone."""
    import onnx

    spec = postprocessor.spec
    buffer = io.BytesIO()
    with ignore_tracer_warnings():
        torch.onnx.export(
            postprocessor,
            example,
            buffer,
            opset_version=opset,
            dynamo=False,
            input_names=[_IMAGES, _RAW_OUTPUT],
            output_names=[_OUTPUT],
            dynamic_axes=_get_dynamic_axes(spec),
        )
    model = onnx.load_from_string(buffer.getvalue())
    batch_size = "batch" if spec.is_dynamic else len(example[0])
    shape = [batch_size, spec.plan.max_det, 6 + spec.output_spec.extra_count]
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(_OUTPUT, onnx.TensorProto.FLOAT, shape))
    return model


def _get_dynamic_axes(spec: GraphSpec) -> dict[str, dict[int, str]]:
    """Return the axes of the post-processor's inputs whose size may vary, by input name."""
    if not spec.is_dynamic:
        return {}
    raw_output_axes = {0: "batch"}
    if not spec.pads_input:
        raw_output_axes[spec.output_spec.anchor_axis] = "anchors"
    return {_IMAGES: {0: "batch", 2: "height", 3: "width"}, _RAW_OUTPUT: raw_output_axes}


def _rename_values(graph: Any, names: Mapping[str, str], prefix: str = "") -> None:
    """Rename the values of an ONNX graph and of its loop bodies by `names`, and give all others `prefix`."""

    def rename(name: str) -> str:
        if not name:  # an optional input or output that is omitted
            return name
        return names.get(name, prefix + name)

    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = rename(value.name)
    for node in graph.node:
        node.input[:] = [rename(name) for name in node.input]
        node.output[:] = [rename(name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_values(attribute.g, names, prefix)


def _add_opencv_guard(graph: Any) -> None:
    """Pass the output through a sequence, so that OpenCV's dnn, which supports none, fails to load the graph.

    It would otherwise load a graph whose shapes depend on values, and return too few boxes without any error.
    """
    import onnx

    rows = "recipe_rows"
    sequence = "recipe_sequence"
    producer = next(node for node in graph.node if _OUTPUT in node.output)
    producer.output[:] = [rows if name == _OUTPUT else name for name in producer.output]
    graph.node.append(onnx.helper.make_node("SequenceConstruct", [rows], [sequence]))
    graph.node.append(onnx.helper.make_node("ConcatFromSequence", [sequence], [_OUTPUT], axis=0))


def find_max_top_k(path: Path) -> int:
    """Return the largest constant K of any TopK in an ONNX file, or 0."""
    import onnx

    graph = onnx.load(path).graph
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    constants |= {tensor.name: tensor for tensor in graph.initializer}
    names = {node.input[1] for node in graph.node if node.op_type == "TopK"} & constants.keys()
    return max((onnx.numpy_helper.to_array(constants[name]).item() for name in names), default=0)


def append_to_onnx(path: Path, postprocessor: GraphPostprocessor, example: Example) -> None:
    """Rewrite an ONNX file so that the post-processor's output replaces the network's first output."""
    import onnx

    model = onnx.load(path)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    graph = model.graph
    appended = convert_to_onnx(postprocessor, example, opset).graph
    _rename_values(graph, {_OUTPUT: _RAW_OUTPUT})
    _rename_values(appended, {name: name for name in (_IMAGES, _RAW_OUTPUT, _OUTPUT)}, "recipe")
    if not postprocessor.spec.is_static:
        _add_opencv_guard(appended)
    for index, node in enumerate(appended.node):  # Ultralytics has TensorRT run nodes of the root scope in 32 bits
        node.name = f"/recipe_{node.op_type}_{index}"
    graph.node.extend(appended.node)
    graph.initializer.extend(appended.initializer)
    graph.output[0].CopyFrom(appended.output[0])
    onnx.save(model, path)


def append_to_openvino(directory: Path, postprocessor: GraphPostprocessor, example: Example) -> None:
    """Rewrite the OpenVINO model in `directory` so that the post-processor's output replaces its first output."""
    import openvino

    (path,) = directory.glob("*.xml")
    core = openvino.Core()
    # Given a path, OpenVINO would memory-map the weights, whose file is overwritten below.
    network = core.read_model(path.read_bytes(), path.with_suffix(".bin").read_bytes())
    appended = core.read_model(convert_to_onnx(postprocessor, example, _OPENVINO_OPSET).SerializeToString())
    raw_result, *other_results = network.get_results()
    network_values = {_IMAGES: network.input(0), _RAW_OUTPUT: raw_result.input_value(0)}
    for parameter in appended.inputs:
        for target in parameter.get_target_inputs():
            target.replace_source_output(network_values[parameter.any_name])
    model = openvino.Model([*appended.get_results(), *other_results], network.get_parameters(), network.name)
    for key, value in network.get_rt_info("model_info").astype(dict).items():
        model.set_rt_info(value, ["model_info", key])
    model.validate_nodes_and_infer_types()
    openvino.save_model(model, path, compress_to_fp16=False)


@contextmanager
def run_openvino_in_32_bits() -> Iterator[None]:
    """Make the models that are compiled within the block compute in 32 bits, which not all processors default to."""
    import openvino

    compile_model = openvino.Core.compile_model

    def compile_in_32_bits(core: Any, model: Any, device_name: str, config: Mapping[str, Any]) -> Any:
        return compile_model(core, model, device_name, {**config, "INFERENCE_PRECISION_HINT": "f32"})

    with override_attribute(openvino.Core, "compile_model", compile_in_32_bits):
        yield


class _JoinedModule(torch.nn.Module):
    """A network followed by the post-processor. The mask prototypes of a segment model are passed through."""

    def __init__(self, network: torch.nn.Module, postprocessor: GraphPostprocessor) -> None:
        super().__init__()
        self.network = network
        self.postprocessor = postprocessor

    def forward(self, images: Tensor) -> NetworkOutput:
        output = self.network(images)
        if isinstance(output, Tensor):
            return self.postprocessor(images, output)
        return self.postprocessor(images, output[0]), output[1]


def write_torchscript(
    path: Path, network: torch.nn.Module, postprocessor: GraphPostprocessor, images: Tensor, metadata: Mapping[str, Any]
) -> None:
    """Write the network with the post-processor, and with `metadata` where Ultralytics reads it."""
    with ignore_tracer_warnings(), path.open("wb") as file:
        module = _trace.trace(_JoinedModule(network, postprocessor), images, strict=False, check_trace=False)
        _serialization.save(module, file, _extra_files={"config.txt": json.dumps(metadata)})
