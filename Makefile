PYTHON ?= python3
# The pinned torch has no build for Python 3.14. Where no older one is installed, uv fetches one.
VENV_PYTHON ?= >=3.11,<3.14
CURRENT_TORCH ?= 2.14.1
CURRENT_TORCHVISION ?= 0.29.1
CURRENT_TORCHAO ?= 0.18.0
CURRENT_TESTS ?= tests/model tests/training tests/checkpoint
PYTEST_ARGS ?= -n 2

UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: install demo test lint test-current constraints

install: .venv/.installed

demo: install
	$(BIN)/dalsegno train tiny
	$(BIN)/dalsegno generate runs/tiny --prompt "def " --max-new-tokens 120 --temperature 0.7

test: install .tools/megablocks-0.10.0
	$(BIN)/pytest $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-current: install .venv-current/.installed-$(CURRENT_TORCH)
	DALSEGNO_OTHER_LANE=$(abspath $(BIN)/python) .venv-current/bin/pytest $(PYTEST_ARGS) $(CURRENT_TESTS)

constraints: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml -o constraints.txt

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet --upgrade pip uv

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$(VENV_PYTHON)" .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraints constraints.txt --editable ".[dev]"
	touch $@

# MegaBlocks' Python source alone, unbuilt: a test runs it with stand-ins for its CUDA kernels.
.tools/megablocks-0.10.0: | .venv/.installed
	TORCH_CUDA_ARCH_LIST=8.0 .tools/bin/pip --python $(BIN)/python download --quiet --no-deps --no-build-isolation \
		--dest .tools megablocks==0.10.0
	$(BIN)/python -m tarfile --extract $@.tar.gz .tools

# Composer and Streaming cap torch and transformers, so the current lane overrides those, and torchao with them.
.venv-current/.installed-$(CURRENT_TORCH): pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$(VENV_PYTHON)" .venv-current
	printf 'torch==$(CURRENT_TORCH)\ntorchvision==$(CURRENT_TORCHVISION)\ntransformers>=5,<6\ntorchao==$(CURRENT_TORCHAO)\n' \
		> .venv-current/overrides.txt
	grep -Ev '^(torch|torchao|torchvision|triton|transformers|tokenizers|huggingface-hub|nvidia-.*)==' constraints.txt \
		> .venv-current/constraints.txt
	$(UV) pip install --quiet --compile-bytecode --python .venv-current --overrides .venv-current/overrides.txt \
		--constraints .venv-current/constraints.txt --editable ".[dev]"
	touch $@
