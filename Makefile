PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The development installs compile no bytecode, so each module is compiled and cached on its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-oldest lint docs bench example refresh-example

demo: $(VENV)/.installed
	$(BIN)/yolo-postopt demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 8

test-fast: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 tests/unit

# The tests that depend most on libraries, with every dependency at the minimum that pyproject.toml declares.
# The newest ONNX does not import with that NumPy.
MINIMUMS := $(shell sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml)
HEAVY := mlflow% optuna% ultralytics%
$(VENV)/oldest: pyproject.toml | $(VENV)/.installed-dev
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $@ $(filter-out $(HEAVY),$(MINIMUMS)) opencv-python
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ $(filter $(HEAVY),$(MINIMUMS))

test-oldest: $(VENV)/oldest
	PYTHONPATH=$(abspath $<) NUMBA_CACHE_DIR=$(abspath $<)/numba-cache PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist.plugin -n 2 --dist loadfile \
		-k "not (onnx or openvino or training or resume or ranks or ndjson or saves or flipped or ocsort)" \
		$(addprefix tests/integration/test_,tasks.py routes.py tracking.py ultralytics.py oracles.py releases.py) \
		tests/unit/recipe tests/unit/utils tests/e2e/test_mlflow.py::test_store_survives_deleted_experiment_and_moved_project

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_api_reference.py

# Needs YOLO_POSTOPT_FIXTURES; docs/benchmarks.md says what that directory holds.
# lsnms pins an older Numba, which its default back end does not use.
bench: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --no-deps lsnms
	$(BIN)/python -m pip install --quiet hotcoco ultrafast-pycocotools vernier
	for name in operations coco trials interfaces exports gpu accuracy harm safety guarantees checks drift views tasks scale; do $(BIN)/python benchmarks/$$name.py || exit 1; done

example: $(VENV)/.installed
	$(BIN)/python scripts/mlflow_example.py

refresh-example: $(VENV)/.installed
	$(BIN)/python scripts/mlflow_example.py --regenerate
	$(BIN)/python scripts/draw_readme_picture.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[export]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e ".[dev]"
	touch $@ $(VENV)/.installed
