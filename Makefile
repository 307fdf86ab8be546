PYTHON ?= python3
BIN := .venv/bin
# Stealing keeps neighbouring tests on one worker, where they share their baseline runs.
WORKERS := --numprocesses 2 --dist worksteal

# TORCH=cpu or TORCH=cu126 takes that build of torch in place of PyPI's. docs/install.md says when to.
TORCH_INDEX ?= https://download.pytorch.org/whl/$(TORCH)
INSTALL := $(BIN)/pip install --constraint requirements.lock
TEST_EXTRAS := dev,deepspeed,eval,tensorboard,wandb

.PHONY: install demo test test-slow test-all test-lowest test-newest kernels lint lock

install: $(BIN)/eftdist

demo: install
	$(BIN)/eftdist pretrain --config demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed
	$(BIN)/pytest $(WORKERS) -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest $(WORKERS) -m "slow and not slowest"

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

# The same on the newest versions that pip finds, torch included, which a plain `pip install .` gives.
test-newest:
	$(PYTHON) -m venv .venv/newest
	.venv/newest/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[$(TEST_EXTRAS)]'
	.venv/newest/bin/pytest $(WORKERS) $(TESTS)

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

$(BIN)/eftdist: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
ifdef TORCH
	$(INSTALL) --no-deps --index-url $(TORCH_INDEX) torch
endif
	$(INSTALL) --editable .
	touch $@

# All that the tests and the linters need besides.
.venv/installed: pyproject.toml requirements.lock | $(BIN)/eftdist
	$(INSTALL) --quiet --editable '.[$(TEST_EXTRAS)]'
	touch $@

# Pins what .venv holds. torch's build and its CUDA libraries are left to each machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+(cpu|cu[0-9]+)$$//; /^(nvidia-|cuda-|triton)/d' > requirements.lock
