PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo
GPU_PYTHON ?= 3.11 3.12 3.13 3.14

.PHONY: demo test test-long test-matrix test-nodes op-table reference tutorial test-random test-random-presets arm-runtime stress gpu-bundle mypy-linux mypy-win32 mypy-darwin

demo: .venv/demo.installed
	$(BIN)/python samples/digits.py $(DEMO)
	$(BIN)/pyqpipe calibrate $(DEMO)/digits.onnx --calibration $(DEMO)/calibration.npz -o $(DEMO)/digits.stats
	$(BIN)/pyqpipe compress $(DEMO)/digits.onnx --recipe w8a8 --calibration $(DEMO)/digits.stats -o $(DEMO)/small.mlir
	$(BIN)/pyqpipe compile $(DEMO)/small.mlir -o $(DEMO)/small.vmfb
	$(BIN)/pyqpipe run $(DEMO)/small.vmfb --input $(DEMO)/test.npz -o $(DEMO)/answers.npz
	$(BIN)/pyqpipe validate $(DEMO)/small.mlir --reference $(DEMO)/digits.onnx --data $(DEMO)/test.npz

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) -j 3 mypy-linux mypy-win32 mypy-darwin
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile -m "not long"

# Each has a cache of its own, since mypy drops one that is for another system.
mypy-linux mypy-win32 mypy-darwin: mypy-%: .venv/dev.installed
	$(BIN)/mypy --platform $* --cache-dir .mypy_cache/$*

test-long: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadfile -m long

# Every model in every preset. `test` takes a part in which each model meets a GPU.
test-matrix: .venv/dev.installed
	PYQPIPE_FULL_MATRIX=1 $(BIN)/pytest -n 2 tests/cross_target/test_matrix.py tests/passes/lower/test_scaled_tables.py \
		tests/passes/lower/test_block_kernels.py tests/passes/lower/test_generation.py tests/passes/cuda/test_contractions.py

# ONNX's own node tests, with fixed and with symbolic sizes. OPTIONS='--target vulkan --op Resize' picks some.
test-nodes: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m conformance.nodes $(OPTIONS)

# The table in docs/onnx.md, from the verdicts that test-nodes stored.
op-table: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m conformance.table

# docs/reference/, from the code.
reference: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m reference_pages

# The output that docs/tutorial.md shows.
tutorial: .venv/dev.installed
	PYQPIPE_REFRESH=1 $(BIN)/pytest "tests/test_manual.py::test_examples[tutorial.md]"

# Random graphs against ONNX Runtime, and through each preset against the simulation.
test-random: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m conformance.fuzz $(or $(SEEDS),0-1999) $(OPTIONS)

test-random-presets: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m conformance.fuzz $(or $(SEEDS),0-239) --recipe all --group 12 $(OPTIONS)

# An hour of all that a server does to its sessions. `make stress STRESS='--seconds 600 --seed 1'` changes it.
stress: .venv/dev.installed
	PYTHONPATH=tests $(BIN)/python -m stress.watchdog $(STRESS)

# A folder that checks and times all of CUDA and Vulkan on another machine, whose Python is one of GPU_PYTHON.
gpu-bundle: .venv/dev.installed .venv/torch.installed
	rm -rf build/gpu-bundle
	for version in $(GPU_PYTHON); do \
		$(BIN)/pip download --quiet --no-deps --only-binary :all: --platform manylinux_2_28_x86_64 \
			--python-version $$version --dest build/gpu-bundle/wheels ml_dtypes \
			"$$($(BIN)/pip freeze | grep -i '^iree.base.runtime==')" || exit; \
	done
	PYTHONPATH=tests $(BIN)/python benchmarks/gpu.py --out build/gpu-bundle $(OPTIONS)

# IREE's runtime for Arm, which qemu-user runs.
arm-runtime: .venv/dev.installed
	$(BIN)/pip install --quiet --upgrade --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 \
		--target .venv/aarch64 "$$($(BIN)/pip freeze | grep -i '^iree.base.runtime==')"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
