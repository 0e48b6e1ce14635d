"""Reading and writing of the YAML files that users edit."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from yolo_postopt.utils.errors import PostoptError

MAX_YAML_BYTES = 2_000_000
MAX_YAML_DEPTH = 12
_MAX_FLOW_LENGTH = 240  # characters; a longer collection gets one line per entry


def read_yaml_bytes(path: Path) -> bytes:
    """Return the content of a file of at most `MAX_YAML_BYTES`."""
    with path.open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise PostoptError(f"{path}: larger than the limit of {MAX_YAML_BYTES:,} bytes")
    return content


def parse_yaml(content: bytes, path: Path) -> dict[str, Any]:
    """Parse a mapping with every scalar as a string: only the schema knows whether `010` is a number or a name."""
    reader = YAML(typ="base", pure=True)
    reader.max_depth = MAX_YAML_DEPTH
    try:
        mapping = reader.load(content)
    except MaxDepthExceededError:
        raise PostoptError(f"{path}: nested beyond the limit on depth, {MAX_YAML_DEPTH} levels") from None
    except MarkedYAMLError as error:
        problem = str(error.problem).split(" with value")[0]
        if "\\t" in problem:
            problem = "found a tab; indent with spaces"
        mark = error.problem_mark
        line = (mark.get_snippet() or "").split("\n")[0].removesuffix(" ...").strip()
        raise PostoptError(f"{path}, line {mark.line + 1} ({line}): {problem}") from None
    except YAMLError as error:
        raise PostoptError(f"{path}: not UTF-8 text ({str(error).splitlines()[0]})") from None
    if not isinstance(mapping, dict):
        raise PostoptError(f"{path}: expected lines of 'key: value'")
    return mapping


class _PortableRepresenter(SafeRepresenter):
    """A representer that also quotes the strings that YAML 1.1 readers, such as PyYAML, convert: `no`, `on`, `1:30`.

    A flow style of None lets ruamel write a collection of scalars on one line, and False forces one line per entry.
    """

    _yaml_1_1 = VersionedResolver(version=(1, 1))

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> ScalarNode:
        if str(tag).endswith(":str") and self._yaml_1_1.resolve(ScalarNode, value, (True, False)) != tag:
            style = "'"
        # Only double quotes escape line breaks such as U+0085. In flow style, `?` and a leading `:` are indicators.
        if not value.isprintable() or "?" in value or value.startswith(":"):
            style = '"'
        return super().represent_scalar(tag, value, style, anchor)

    def represent_mapping(self, tag: Any, mapping: Any, flow_style: Any = None) -> Any:
        is_root = not self.object_keeper[1:]
        is_short = len(str(mapping)) < _MAX_FLOW_LENGTH
        return super().represent_mapping(tag, mapping, None if is_short and not is_root else False)

    def represent_sequence(self, tag: Any, sequence: Any, flow_style: Any = None) -> Any:
        is_short = len(str(sequence)) < _MAX_FLOW_LENGTH
        return super().represent_sequence(tag, sequence, None if is_short else False)


def format_yaml(mapping: dict[str, Any]) -> str:
    """Return `mapping` as YAML in its own key order, with one top-level key per line."""
    writer = YAML(typ="safe", pure=True)
    writer.Representer = _PortableRepresenter
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.width = MAX_YAML_BYTES  # a line break inside a key would make the file unreadable
    text = io.StringIO()
    writer.dump(mapping, text)
    return text.getvalue()
