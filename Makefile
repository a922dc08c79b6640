PYTHON ?= python3
VENV ?= .venv
# The oldest supported versions get an environment of their own.
OLDEST_VENV ?= .venv-oldest
OLDEST = "torch==2.11.*" "triton==3.6.*" "transformers==5.17.*"
VLLM_VENV ?= .venv-vllm
VLLM = vllm==0.36.0
TORCH_VERSIONS ?= 2.11 2.12 2.13 2.14 2.15 2.16
WORKERS ?= auto
PYTEST = -m pytest -n $(WORKERS) --dist worksteal
IN_CI = not accuracy and not slow and not vllm
# Long tests that depend little on the versions of torch and Triton.
NEWEST_ONLY = test_targets and others or shuffled or candidate and many or avx or amx and not int

.PHONY: demo test test-all test-oldest test-versions test-ptx test-stand-in test-vllm lint
.PHONY: cpu-peers gpu-check gpu-check-dry gpu-present
.NOTPARALLEL:
.SECONDARY:

demo: $(VENV)/installed-transformers
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/installed-dev
	$(VENV)/bin/python $(PYTEST) -m "$(IN_CI) and not thorough" $(ARGS)

test-all: test
	$(VENV)/bin/python $(PYTEST) -m "$(IN_CI) and thorough" $(ARGS)
	$(MAKE) test-ptx test-stand-in ARGS=--no-skips

# These two need Triton's compiler in place of its interpreter, and so processes of their own.
test-ptx: $(VENV)/installed-dev
	TRITON_INTERPRET=0 $(VENV)/bin/python $(PYTEST) tests/ptx $(ARGS)

test-stand-in: $(VENV)/installed-dev
	$(VENV)/bin/python -m tests.stand_in $(PYTEST) tests/stand_in $(ARGS)

test-oldest: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/python $(PYTEST) \
		-k "not ($(NEWEST_ONLY))" \
		tests/backend tests/weights tests/passes tests/checkpoint tests/integrations \
		tests/released tests/kernels tests/distributed/test_sharding.py \
		tests/distributed/test_fsdp.py \
		tests/test_everyday.py tests/test_ops.py tests/test_compat.py $(ARGS)
	TRITON_INTERPRET=0 $(OLDEST_VENV)/bin/python $(PYTEST) --no-skips tests/ptx $(ARGS)
	$(OLDEST_VENV)/bin/python -m tests.stand_in $(PYTEST) --no-skips tests/stand_in $(ARGS)

test-vllm: export VLLM_TARGET_DEVICE = cpu
test-vllm: export VLLM_HOST_IP = 127.0.0.1
test-vllm: export VLLM_NO_USAGE_STATS = 1
test-vllm: $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/python $(PYTEST) tests/readers/test_vllm.py -m vllm $(ARGS)

test-versions: $(addprefix test-torch-,$(TORCH_VERSIONS))

test-torch-%: .venv-torch%/installed
	.venv-torch$*/bin/python $(PYTEST) tests/test_everyday.py tests/released tests/test_compat.py \
		tests/passes/test_regions.py $(ARGS)
	.venv-torch$*/bin/python -m tests.stand_in $(PYTEST) -m everyday tests/stand_in $(ARGS)

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The peers of `python -m benchmarks.cpu`. llama.cpp is built here, for this processor.
cpu-peers: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF
cpu-peers:
	$(call install,$(VENV),--no-binary llama-cpp-python --editable ".[cpu-peers]")

# These install nothing. $(PYTHON) needs torch, Triton, transformers, diffusers, pytest-xdist and
# hypothesis, and torchao for the peers. gpu-check-1, -2 and -3 each end within ten minutes.
# LIMIT is a command to put in front, such as "timeout 300".
GPU_CHECK = -m benchmarks.gpu_check

gpu-check:
	$(LIMIT) $(PYTHON) $(GPU_CHECK) $(PARTS) $(ARGS)

gpu-check-%:
	$(LIMIT) $(PYTHON) $(GPU_CHECK) $* $(ARGS)

gpu-check-dry:
	$(PYTHON) -m tests.stand_in $(GPU_CHECK) --dry-run --out out/dry-run.json $(PARTS) $(ARGS)

gpu-present:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no GPU: try make gpu-check-dry'"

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
	$(call install,$(OLDEST_VENV),$(OLDEST) --editable ".[dev]")
	touch $@

$(VLLM_VENV)/installed: pyproject.toml tests/readers/requirements.txt
	$(call install,$(VLLM_VENV),--requirement tests/readers/requirements.txt --editable ".[test]")
	$(VLLM_VENV)/bin/uv pip install --quiet --python $(VLLM_VENV)/bin/python --no-deps $(VLLM)
	touch $@

.venv-torch%/installed: pyproject.toml
	$(call install,.venv-torch$*,"torch==$*.*" --editable ".[test]")
	touch $@
