PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench soak

demo: .venv/.installed
	$(BIN)/python -m orchestrator run vector_example

test: .venv/.dev-installed .venv/compose
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Without these two variables OpenBLAS picks its best kernel, so numpy is a fair baseline.
bench: .venv/.dev-installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

soak: .venv/.dev-installed
	$(BIN)/python -m pytest -v --durations=0 tests/soak.py

# Compose checks docker/compose.yaml. Without it, those tests are skipped.
.venv/compose: | .venv/.installed
	if command -v micromamba >/dev/null; then \
	    micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge docker-compose; \
	fi

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
