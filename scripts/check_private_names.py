"""Fail if the package uses a private name of Ultralytics outside `upstream.py`.

    python scripts/check_private_names.py [FILE ...]

By default it reads the integration, which is the only importer of Ultralytics, and the modules beside the commands.
A private name is foreign to a file that does not define it. The installed Ultralytics is not consulted, so that a new
release cannot change the result.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "yolo_postopt"
UPSTREAM = PACKAGE / "integrations/ultralytics/upstream.py"
PRIVATE_NAME = re.compile(r"_[A-Za-z]\w*(?<!__)")
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}
ATTRIBUTE_FUNCTIONS = {"getattr", "hasattr", "setattr", "delattr", "override_attribute", "pop", "get", "_get_method"}


def list_defined_names(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


def generate_uses(tree: ast.AST) -> Iterator[tuple[int, str, bool]]:
    """Yield the line and the name of each attribute or import, and whether it is certain to be another module's."""
    class_names = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    bases = [base for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases]
    extends_own_class = any(ast.unparse(base) in class_names for base in bases)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, node.attr, ast.unparse(node.value) == "super()" and not extends_own_class
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.lineno, alias.name, True
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ATTRIBUTE_FUNCTIONS:
            for argument in node.args:
                if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
                    yield node.lineno, argument.value, False


def find_foreign_names(path: Path, known_names: frozenset[str] = frozenset()) -> list[tuple[int, str]]:
    """Return the line and the name of each use of a private name that is foreign to `path`, or is in `known_names`."""
    tree = ast.parse(path.read_bytes())
    own_names = (list_defined_names(tree) | NAMED_TUPLE_METHODS) - known_names
    return [
        (line, name)
        for line, name, is_foreign in generate_uses(tree)
        if PRIVATE_NAME.fullmatch(name) and (is_foreign or name not in own_names)
    ]


def main() -> int:
    upstream_names = frozenset(name for _, name in find_foreign_names(UPSTREAM))
    paths = list(map(Path, sys.argv[1:]))
    if not paths:
        paths = sorted(
            {*PACKAGE.glob("*.py"), *PACKAGE.glob("sources/*.py"), *UPSTREAM.parent.rglob("*.py")} - {UPSTREAM}
        )
        print(f"The private names of Ultralytics in {UPSTREAM.name}: {', '.join(sorted(upstream_names))}")
    violations = [(path, *use) for path in paths for use in find_foreign_names(path, upstream_names)]
    for path, line, name in violations:
        print(f"{path}:{line}: the private name {name} belongs in {UPSTREAM.name}")
    return int(bool(violations))


if __name__ == "__main__":
    sys.exit(main())
