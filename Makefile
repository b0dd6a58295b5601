PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
QUESTION := Could you warm the study up to 22 degrees?

.PHONY: demo test test-fast peers lint benchmark

demo: $(VENV)/.installed
	@echo "== Before: $(QUESTION)"
	@$(BIN)/entrenar generate HuggingFaceTB/SmolLM2-135M-Instruct "$(QUESTION)" --max-new-tokens 40 --quiet
	$(BIN)/entrenar train recipes/smart-home.yaml --overwrite
	@echo "== After: $(QUESTION)"
	@$(BIN)/entrenar generate runs/smart-home "$(QUESTION)" --max-new-tokens 40 --quiet

# Tests start hundreds of processes, which would each compile our sources without bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

test: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)

test-fast: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

# The programs that the tests of GGUF files and of the manual need. Without them, those tests skip.
# Each has a folder of its own, as their builds of ggml clash.
peers: .peers/llama.cpp .peers/ollama .peers/actionlint

BUILD = =*=cpu*
.peers/actionlint: BUILD =
.peers/%:
	micromamba create --quiet --yes --prefix ./$@ --override-channels --channel conda-forge '$*$(BUILD)'

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m tests.benchmarks.cpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@ $(VENV)/.installed
