PYTHON ?= python3
# The release that the tests are run on. Any torch from 2.11 up will do: make test TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Most installed modules are never imported, so Python compiles and caches each on first use.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test coverage lint

demo: .venv/.installed
	$(BIN)/zoo fit --config soft_tree --data DigitsDataModule
	$(BIN)/zoo fit --config gal --data VehicleDataModule

test: .venv/.dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --disable-warnings

coverage: .venv/.dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --cov --disable-warnings

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)' --editable .
	touch $@

# uv installs the many tools in a fraction of pip's time. pip installs torch, since its settings may choose the build.
.venv/.dev-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --no-deps '$(TORCH)' uv
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --quiet --python $(BIN)/python '$(TORCH)' --editable '.[dev]'
	touch .venv/.installed $@
