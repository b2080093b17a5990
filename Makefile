# docs/installing.md describes these targets.

# The versions that the pins have wheels for come first. Each is run, since a name on the PATH may be an inactive shim.
PYTHON_NAMES := python3.11 python3.12 python3.13 python3.14 python3 python python3.15 python3.16
PYENV_PYTHONS := "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.*/bin/python3
# Debian and Ubuntu ship Python without ensurepip, which a virtual environment needs.
IS_USABLE := -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1
PYTHON ?= $(shell for python in $(PYTHON_NAMES) $(PYENV_PYTHONS); do "$$python" $(IS_USABLE) && echo "$$python" && break; done)

UV := .tools/uv/bin/uv
SKYPILOT := .tools/skypilot
VLLM := .tools/vllm/bin/vllm
HARBOR := .tools/harbor
OLDEST := .tools/oldest
PYTEST_FLAGS ?= --numprocesses 2 --dist worksteal
TORCH_TESTS := tests/devices tests/model tests/objectives tests/planning tests/sampling tests/training

# Container images often set this. The install compiles no bytecode, so every process would then compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-oldest test-harbor test-vllm lint pins check-pins test-oldest-torch test-newest-torch

install: .venv/.installed

demo: .venv/.installed-for-demo
	.venv/bin/python examples/demo/run.py

test: install
	.venv/bin/pytest $(PYTEST_FLAGS) -m 'not slow'

test-slow: install $(SKYPILOT)/.installed
	.venv/bin/pytest $(PYTEST_FLAGS) -m slow $(if $(MOST_CASES),--most-cases $(MOST_CASES))

# The other targets run the same tests against a stand-in. These share servers, so they run in one process.
test-vllm: install $(VLLM)
	SNUGFIT_TEST_VLLM=$(abspath $(VLLM)) .venv/bin/pytest $(PYTEST_FLAGS) --numprocesses 0 tests/serving

# The other targets skip the tests that need Harbor.
test-harbor: install $(HARBOR)/.installed
	PATH="$$PATH:$(abspath $(HARBOR))/bin" .venv/bin/pytest $(PYTEST_FLAGS) tests/tasks/test_harbor.py

lint: install
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

# Environments

.venv/bin/pip:
	@"$(PYTHON)" $(IS_USABLE) || { \
	  echo "snugfit needs Python 3.11 or newer with its venv module (python3-venv on Debian and Ubuntu)."; \
	  echo "$(if $(PYTHON),$(PYTHON) is not such a Python,None was found). Install one, or name one: make PYTHON=/path/to/python"; \
	  exit 1; } >&2
	"$(PYTHON)" -m venv .venv

# Installs the requirement that it is called with. Python compiles the few modules that it imports, so pip need not.
define install_pinned
	@if .venv/bin/python -c 'import sys; sys.exit(sys.version_info >= (3, 15))'; then pins='--constraint constraints.txt'; \
	else pins=--prefer-binary; echo "The tested versions have no wheels for this Python, so the newest are installed." >&2; fi; \
	set -x; .venv/bin/python -m pip install --no-compile $$pins --editable '$(1)'
	touch $@
endef

.venv/.installed-for-demo: pyproject.toml constraints.txt | .venv/bin/pip
	$(call install_pinned,.)

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/pip
	$(call install_pinned,.[dev])
	touch .venv/.installed-for-demo

# A slow test checks job definitions with SkyPilot, which needs an older click than huggingface_hub accepts.
$(SKYPILOT)/.installed: | .venv/bin/pip
	.venv/bin/python -m venv $(SKYPILOT)
	$(SKYPILOT)/bin/python -m pip install --quiet --no-compile skypilot==0.14.1
	touch $@

# Harbor needs Python 3.12. Its trials run in processes of their own, so this environment needs nothing else.
HARBOR_PYTHON ?= $(shell for python in $(PYTHON_NAMES) $(PYENV_PYTHONS); do "$$python" $(subst 11,12,$(IS_USABLE)) && echo "$$python" && break; done)
$(HARBOR)/.installed:
	@test -n "$(HARBOR_PYTHON)" || { echo "Harbor needs Python 3.12 or newer. Name one: make HARBOR_PYTHON=/path/to/python" >&2; exit 1; }
	"$(HARBOR_PYTHON)" -m venv $(HARBOR)
	$(HARBOR)/bin/python -m pip install --quiet --no-compile harbor==0.26.0
	touch $@

$(VLLM): .ci/build-vllm | .venv/bin/pip
	.ci/build-vllm .venv/bin/python .tools/vllm

$(UV): | .venv/bin/pip
	.venv/bin/python -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet uv==0.13.15

# Pins

# The extra `dev` has all others but `harbor`, whose libraries would move torch's pin on Python 3.12.
# Pins that still resolve are kept. UPGRADE=--upgrade moves them all, and UPGRADE='--upgrade-package torch' moves one.
pins: $(UV)
	$(UV) pip compile pyproject.toml --quiet --no-config --extra dev --universal --python-version 3.11 --no-annotate \
	  --custom-compile-command 'make pins' --output-file constraints.txt $(UPGRADE)

check-pins: $(UV)
	.ci/check-pins $(UV) constraints.txt

# The oldest libraries that pyproject.toml allows

# These tests depend most on the libraries' versions. OLDEST_TESTS=tests runs them all.
OLDEST_TESTS ?= tests/recipe tests/test_extending.py tests/data/test_reading.py tests/model/test_experts.py \
  tests/model/test_current_families.py tests/model/test_new_families.py tests/model/test_library_internals.py \
  tests/sampling/test_decoding.py tests/syntax tests/tasks/test_answer_styles.py \
  tests/exporting/test_current_families.py tests/exporting/test_gguf.py tests/exporting/test_library_internals.py

# They are laid over .venv, which keeps its torch: that is gigabytes, and has its own target below.
$(OLDEST)/.installed: pyproject.toml constraints.txt | $(UV)
	rm -rf $(OLDEST) && mkdir -p $(OLDEST)
	grep -E '^(torch|triton)==' constraints.txt > $(OLDEST)/kept.txt
	$(UV) pip compile pyproject.toml --quiet --no-config --no-annotate --no-header --only-binary :all: \
	  --extra datasets --extra gguf --extra near --extra qlora --resolution lowest-direct \
	  --constraints $(OLDEST)/kept.txt --output-file $(OLDEST)/all.txt
	cut -d' ' -f1 constraints.txt | grep -vxF -f - $(OLDEST)/all.txt > $(OLDEST)/others.txt
	$(UV) pip install --quiet --python .venv/bin/python --no-deps --target $(OLDEST) --requirements $(OLDEST)/others.txt
	touch $@

# Plugins are named, because .venv's may belong to newer versions of the libraries.
test-oldest: install $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/bin/python -m pytest -p xdist.plugin \
	  $(PYTEST_FLAGS) -m 'not slow' --most-cases 2 $(OLDEST_TESTS)

# The two ends of the range of torch that pyproject.toml allows

RESOLUTION_oldest := lowest-direct
RESOLUTION_newest := highest

# Only torch and what it forces differ from the pins, because uv keeps the versions in its output file where it can.
test-oldest-torch test-newest-torch: test-%-torch: $(UV)
	test -x .tools/torch-$*/bin/python || $(UV) venv --quiet --python .venv/bin/python .tools/torch-$*
	cp constraints.txt .tools/torch-$*/requirements.txt
	export VIRTUAL_ENV=.tools/torch-$* && \
	torch=$$($(UV) pip compile pyproject.toml --quiet --no-deps --only-binary torch --resolution $(RESOLUTION_$*) | grep '^torch==') && \
	echo "Testing with $$torch" && \
	$(UV) pip compile pyproject.toml --quiet --extra dev --upgrade-package "$$torch" --output-file $$VIRTUAL_ENV/requirements.txt && \
	$(UV) pip install --quiet --exact --requirements $$VIRTUAL_ENV/requirements.txt --editable .
	.tools/torch-$*/bin/pytest $(PYTEST_FLAGS) $(TORCH_TESTS)
