PYTHON ?= python3
VENV ?= .venv
# The oldest supported versions get an environment of their own.
OLDEST_VENV ?= .venv-oldest
WORKERS ?= auto
GPU_TESTS = tests/kernels/test_kernels.py tests/kernels/test_gpu.py \
	tests/backend/test_values.py tests/backend/test_schemes.py tests/backend/test_gpu.py \
	tests/passes/test_experts.py

.PHONY: demo test test-oldest lint gpu-check gpu-check-dry

demo: $(VENV)/installed-transformers
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-oldest: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/python -m pytest -n $(WORKERS) --dist worksteal \
		-k "not (others or second_process or triton_is_absent or shuffled or (candidate and many))" \
		tests/backend/test_compile.py tests/kernels tests/distributed/test_sharding.py \
		tests/passes/test_experts.py tests/test_ops.py tests/test_compat.py $(ARGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# These two install nothing. $(PYTHON) needs torch, Triton, transformers, pytest-xdist and hypothesis.
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no GPU: try make gpu-check-dry'"
	$(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist worksteal $(GPU_TESTS)
	$(PYTHON) -m benchmarks.gpu $(ARGS)

gpu-check-dry:
	$(PYTHON) -m pytest -q --collect-only $(GPU_TESTS)
	$(PYTHON) -m benchmarks.gpu --dry-run $(ARGS)

# uv installs torch's gigabytes several times faster than pip.
define install
	$(PYTHON) -m venv $(1)
	$(1)/bin/pip install --quiet uv
	$(1)/bin/uv pip install --quiet --python $(1)/bin/python $(2)
endef

$(VENV)/installed-%: pyproject.toml
	$(call install,$(VENV),--editable ".[$*]")
	touch $@

$(OLDEST_VENV)/installed: pyproject.toml
	$(call install,$(OLDEST_VENV),"torch==2.11.*" "triton==3.6.*" --editable ".[test]")
	touch $@
