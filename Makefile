BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
# The test models are too small to use several threads well, so the cores go to processes.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-quick lint gpu-check

demo: .venv/.installed
	$(BIN)/forgedeploy demo

test: .venv/.installed-dev
	$(PYTEST)

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Downloads nothing: it uses .venv if there is one, and otherwise what $(PYTHON) or python3 has.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(or $(PYTHON),python3)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(or $(PYTHON),python$(shell cat .python-version)) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet -e .
	touch $@

# timm is only compared with, in one test. Its own dependencies would replace the installed torch.
.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet -e '.[dev,serve,ray,objects]'
	$(INSTALL) --quiet --no-deps timm
	touch $@ .venv/.installed
