PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-all kernels lint lock

demo: .venv/installed
	$(BIN)/eftdist pretrain --config demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m slow

test-all: .venv/installed
	$(BIN)/pytest --numprocesses 2

# The CUDA kernels with no GPU: generated, compiled, and interpreted against eager. Triton gets a folder of
# its own, so that the other targets run without it.
kernels: .venv/installed
	test -d .venv/triton || $(BIN)/pip install --quiet --no-deps --target .venv/triton triton==3.7.1
	PYTHONPATH=.venv/triton $(BIN)/python -m tests.card.kernels

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev,deepspeed,tensorboard,wandb]'
	touch $@

# Pins what .venv holds. torch's build and its CUDA libraries are left to each machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+(cpu|cu[0-9]+)$$//; /^(nvidia-|cuda-|triton)/d' > requirements.lock
