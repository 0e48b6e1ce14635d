PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The number of xdist workers of test-fast, test-oldest and test-contract.
WORKERS ?= 2
# The development installs compile no bytecode, so each module is compiled and cached on its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-slow test-oldest test-contract lint docs bench example refresh-example

demo: $(VENV)/.installed
	$(BIN)/yolo-postopt demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 8

test-fast: $(VENV)/.installed-dev
	$(BIN)/pytest -n $(WORKERS) tests/unit

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 8 --ignore tests/unit

# The tests that depend most on libraries, with every dependency at the minimum that pyproject.toml declares.
# The newest ONNX does not import with that NumPy.
MINIMUMS := $(shell sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml)
HEAVY := mlflow% ultralytics%
# Hypothesis parses every imported module that is outside a directory named site-packages.
OLDEST_PACKAGES := $(abspath $(VENV))/oldest/site-packages
OLDEST_VARIABLES := PYTHONPATH=$(OLDEST_PACKAGES) NUMBA_CACHE_DIR=$(abspath $(VENV))/oldest/numba-cache

# This can run during the development install: the last command, which compiles the kernels, does not use it (-S).
$(VENV)/oldest/.installed: pyproject.toml | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $(OLDEST_PACKAGES) $(filter-out $(HEAVY),$(MINIMUMS)) opencv-python
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(OLDEST_PACKAGES) $(filter $(HEAVY),$(MINIMUMS))
	$(OLDEST_VARIABLES) $(BIN)/python -S scripts/compile_kernels.py
	touch $@

test-oldest: $(VENV)/.installed-dev $(VENV)/oldest/.installed
	$(OLDEST_VARIABLES) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist.plugin -n $(WORKERS) --dist loadfile \
		-k "not (onnx or openvino or training or resume or ranks or ndjson or saves or flipped or ocsort)" \
		$(addprefix tests/integration/test_,tasks.py routes.py tracking.py ultralytics.py oracles.py) tests/contract/test_releases.py \
		tests/unit/recipe tests/unit/utils tests/e2e/test_mlflow.py::test_store_survives_deleted_experiment_and_moved_project

# The tests that depend on the behavior of Ultralytics: on the installed release, or as in `make test-contract RELEASE=8.4.190`.
RELEASE_PACKAGES := $(if $(RELEASE),$(abspath $(VENV))/releases/$(RELEASE)/site-packages)

test-contract: $(VENV)/.installed-dev $(RELEASE_PACKAGES)
	PYTHONPATH=$(RELEASE_PACKAGES) $(BIN)/pytest -n $(WORKERS) --dist loadfile tests/contract/test_releases.py \
		$(addprefix tests/integration/test_,tasks.py routes.py ultralytics.py tracking.py oracles.py)

# Older releases train with polars.
$(abspath $(VENV))/releases/%/site-packages: | $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ ultralytics==$*
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $@ polars

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_private_names.py

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_api_reference.py

# Needs YOLO_POSTOPT_FIXTURES; docs/benchmarks.md says what that directory holds.
# lsnms pins an older Numba, which its default back end does not use.
bench: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --no-deps lsnms
	$(BIN)/python -m pip install --quiet hotcoco ultrafast-pycocotools vernier
	for name in operations coco trials interfaces overheads exports gpu accuracy harm safety guarantees checks drift views tasks scale; do $(BIN)/python benchmarks/$$name.py || exit 1; done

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
