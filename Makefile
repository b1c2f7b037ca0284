PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := mpi,offline,onnx,tensorboard,theano,video
# The tests start hundreds of processes, each of which would otherwise parse the library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest test-arm test-windows lint

demo: $(VENV)/.installed
	rm -rf runs/demo
	$(BIN)/baselines-fit fit examples/cartpole.npz --out runs/demo/recorded
	$(BIN)/baselines-fit train CartPole-v1 --total-steps 30000 --out runs/demo/cartpole
	$(BIN)/baselines-fit evaluate runs/demo/cartpole
	$(BIN)/baselines-fit show runs/demo/cartpole
	$(BIN)/baselines-fit plot runs/demo/cartpole -o runs/demo/cartpole.png

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -q -m "not slow" $(TESTS)

# Many of these wait for other processes, so a third worker fills the gaps.
test-slow: $(VENV)/.installed-sb3
	$(BIN)/pytest -n 3 --dist worksteal -q -m slow

test-lowest: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable ".[$(EXTRAS)]"
	$(BIN)/uv pip install --quiet --python .venv-lowest hypothesis onnxruntime pytest pytest-xdist
	.venv-lowest/bin/pytest -n 2 --dist worksteal -q -m "not slow" $(TESTS)

# These need no second process, which qemu-user could not start.
PORTABLE := tests/platforms/test_short_runs.py tests/engines/test_open_engine.py \
	tests/engines/test_fused_loops.py tests/engines/test_steps.py -m "not slow" -k "not exchange"

test-arm:
	PYTHON=$(PYTHON) tests/platforms/arm.sh -m pytest -q $(PORTABLE)

test-windows:
	PYTHON=$(PYTHON) tests/platforms/windows.sh -m pytest -q $(PORTABLE) \
		tests/logs tests/tables tests/analysis/test_show.py tests/storage/test_saving.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "baselines-fit needs Python 3.11 or newer; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,$(EXTRAS)]"
	touch $@ $(VENV)/.installed

# Minari's collector, which writes a data set for one test, needs JAX. MPE2 and Optuna run examples.
$(VENV)/.installed-sb3: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --editable ".[mujoco,sb3]" "minari[create]" mpe2 optuna tensordict
	touch $@
