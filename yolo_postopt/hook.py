"""Imported by `yolo_postopt_hook.pth`, only when the program is `yolo` or `python -m ultralytics`, and an
argument names `postprocess`, `resume` or `cfg`.

Python is still starting then, and other packages may not be on its path yet. So this only arranges that, once
the program imports Ultralytics' entry point, that entry point is wrapped.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def _needs_package(argv: list[str]) -> bool:
    """Return whether the arguments of `yolo` name `postprocess`, or may resume a training that had it."""
    from yolo_postopt.integrations.ultralytics.checkpoints import may_resume_with_recipe

    pairs = [argument.lstrip("-").partition("=") for argument in argv]
    arguments = {key: value.removesuffix(",") for key, _, value in pairs}
    return any(key.startswith("postprocess") for key in arguments) or may_resume_with_recipe(arguments)


def _wrap_entrypoint(module: ModuleType) -> None:
    original_entrypoint = module.entrypoint

    def run_entrypoint() -> None:
        module.entrypoint = original_entrypoint  # type: ignore[attr-defined]
        if not _needs_package(module.merge_equals_args(sys.argv[1:])):
            original_entrypoint()
            return
        from yolo_postopt.cli import main

        if exit_status := main(as_yolo=True):
            sys.exit(exit_status)  # the `yolo` script of newer releases discards a return value

    module.entrypoint = run_entrypoint  # type: ignore[attr-defined]


class _EntryPointFinder:
    """An import hook that wraps the entry point as soon as its module has been executed."""

    def find_spec(self, name: str, path: list[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "ultralytics.cfg":
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path)
        assert spec is not None and spec.loader is not None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap_entrypoint(module)

        spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _EntryPointFinder())  # type: ignore[arg-type]
