VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

.PHONY: demo test lint test-oldest test-vllm tokenizers

demo: $(VENV)/.installed
	$(BIN)/pencil solve examples/problems/pigeons.cnf examples/problems/game.qdimacs examples/problems/street.json

test: $(VENV)/.developing
	$(BIN)/pytest -q -n auto --dist loadgroup $(ARGS)

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-oldest: $(VENV)/.developing $(VENV)/oldest
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/pytest -q -p xdist -n auto --dist loadgroup tests/generation tests/training tests/pretrained tests/sharing tests/experiments

# VLLM is the program, from an environment of its own. VLLM_KERNELS: stand-in kernels, to run its CUDA wheel on a CPU.
VLLM ?= vllm
test-vllm: $(VENV)/.developing
	PENCIL_VLLM=$(VLLM) PENCIL_VLLM_KERNELS=$(abspath $(VLLM_KERNELS)) $(BIN)/pytest -q -rs tests/serving -k vllm $(ARGS)

tokenizers: $(VENV)/.installed
	$(BIN)/python -m pencil_hf.experiments.bundle tokenizer

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# With the environment's own NumPy, as Numba may not take the newest.
$(VENV)/oldest: | $(VENV)/.installed
	$(BIN)/pip install --quiet --target $@ transformers==5.17.0 "$$($(BIN)/pip freeze | grep ^numpy==)"
