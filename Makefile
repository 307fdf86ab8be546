PYTHON ?= python3
BIN := .venv/bin
# Stealing keeps neighbouring tests on one worker, where they share their baseline runs.
WORKERS := --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-all test-lowest kernels lint lock

demo: .venv/installed
	$(BIN)/eftdist pretrain --config demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed
	$(BIN)/pytest $(WORKERS) -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest $(WORKERS) -m slow

test-all: .venv/installed
	$(BIN)/pytest $(WORKERS)

# The quick tests on the lowest versions that pyproject.toml allows; TESTS=tests/data picks others. The second
# environment takes all else from the first, torch included, but not its pytest plugins, which may not fit.
TESTS ?= -m "not slow"
test-lowest: .venv/installed
	$(PYTHON) -m venv .venv/lowest
	echo $(CURDIR)/.venv/lib/python3*/site-packages > $$(echo .venv/lowest/lib/python3*/site-packages)/base.pth
	.venv/lowest/bin/pip install --quiet $$(sed -nE '/torch|setuptools/d; s/.*"([a-z_]+)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)
	.venv/lowest/bin/python -m pytest --disable-plugin-autoload -p xdist -p timeout $(WORKERS) $(TESTS)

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
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev,deepspeed,eval,tensorboard,wandb]'
	touch $@

# Pins what .venv holds. torch's build and its CUDA libraries are left to each machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+(cpu|cu[0-9]+)$$//; /^(nvidia-|cuda-|triton)/d' > requirements.lock
