PYTHON ?= python3
VENV ?= .venv
# The oldest supported versions get an environment of their own.
OLDEST_VENV ?= .venv-oldest
WORKERS ?= auto
KERNEL_TESTS = tests/kernels/test_kernels.py tests/kernels/test_gpu.py
BACKEND_TESTS = tests/backend/test_values.py tests/backend/test_schemes.py \
	tests/backend/test_gpu.py tests/passes/test_experts.py tests/passes/test_prenorms.py

.PHONY: demo test test-oldest lint gpu-check gpu-check-dry gpu-present
.NOTPARALLEL:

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

# These install nothing. $(PYTHON) needs torch, Triton, transformers, diffusers, pytest-xdist and
# hypothesis, and torchao for the peers. Each part stops at the limit, and keeps what it has measured.
LIMIT ?= timeout 470
PARTS ?= kernels backend llama layers schemes flux moe experts blocks
GPU_PYTEST = $(LIMIT) $(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist worksteal

gpu-check: $(addprefix gpu-check-,$(PARTS))

gpu-present:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no GPU: try make gpu-check-dry'"

gpu-check-kernels: gpu-present
	$(GPU_PYTEST) $(KERNEL_TESTS)

gpu-check-backend: gpu-present
	$(GPU_PYTEST) $(BACKEND_TESTS)

# A benchmark that runs out of time does not stop the next one.
gpu-check-%: gpu-present
	$(LIMIT) $(PYTHON) -m benchmarks.gpu $* $(ARGS) || test $$? = 124

gpu-check-dry:
	$(PYTHON) -m pytest -q --collect-only $(KERNEL_TESTS) $(BACKEND_TESTS)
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
