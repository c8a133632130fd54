PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

IMAGE ?= gpuplug:local

# For gpu-check-bundle. Only the command line changes them, since Python's images export a PYTHON_VERSION of their own.
PYTHON_VERSION = 3.12
ARCH = x86_64

.PHONY: bench bytecode check-dist demo dist e2e e2e-tools fuzz gpu-check gpu-check-bundle image lab lint manifests protos soak test test-arm64 test-deploy test-thorough test-versions vm

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# The tests start gpuplug hundreds of times, and Python may be set never to write bytecode by itself.
bytecode: $(VENV)/.base
	@$(BIN)/python -m compileall -q deviceplugin csvdiscovery

demo: bytecode
	@$(BIN)/gpuplug demo

test: $(VENV)/.test bytecode
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 6 --dist worksteal --ignore tests/deploy

# The chart and the manifests. Needs helm.
test-deploy: $(VENV)/.test
	$(BIN)/pytest -q tests/deploy

# Random examples, where `make test` tries a few fixed ones. Not part of CI.
fuzz: $(VENV)/.test
	FUZZ_EXAMPLES=$(or $(EXAMPLES),2000) $(BIN)/pytest -q tests/parsing/test_fuzz.py $(if $(ONLY),-k '$(ONLY)')

# The oldest and the newest Python and dependencies. Not part of CI.
test-versions:
	scripts/test-versions.sh $(ONLY)

test-thorough: $(VENV)/.test
	THOROUGH=1 $(BIN)/pytest -q $$(grep -rl --include='test_*.py' -e effort.examples -e run_histories tests)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.sh' .ci/run | xargs -0 $(BIN)/shellcheck

e2e: $(VENV)/.test bytecode
	$(BIN)/pytest -v --durations=40 tests/e2e $(if $(ONLY),-k '$(ONLY)')

soak: $(VENV)/.test bytecode
	$(BIN)/python -m tests.soak --minutes $(or $(MINUTES),20) $(if $(SEED),--seed $(SEED)) $(if $(ONLY),--only $(ONLY))

e2e-tools: $(VENV)/.test
	$(BIN)/python -m tests.e2e.tools

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ONLY)

# Slices and a kubelet against a real systemd on cgroup v2, in a QEMU guest. Not part of CI.
vm: $(VENV)/.test
	PYTHON=$(BIN)/python tests/vm/run.sh $(ONLY)

# The wheel's demo and the Jetson tests on an emulated arm64. Not part of CI.
test-arm64:
	PYTHON='$(PYTHON)' tests/arm64/run.sh $(if $(ONLY),-k '$(ONLY)')

# For a machine with a real GPU. Changes nothing.
gpu-check: $(VENV)/.base
	@$(BIN)/gpuplug gpu-check

# One archive that runs that check offline, with nothing but Python.
gpu-check-bundle:
	@PYTHON='$(PYTHON)' scripts/gpu-check-bundle.sh '$(PYTHON_VERSION)' '$(ARCH)' dist

protos:
	PYTHON=$(PYTHON) scripts/generate-protos.sh

image:
	docker build --tag '$(IMAGE)' .

# The wheel, the chart package and the image archive, in dist/. Both take IMAGE_REPOSITORY.
dist:
	@PYTHON='$(PYTHON)' scripts/dist.sh $(ONLY)

check-dist:
	@PYTHON='$(PYTHON)' scripts/check-dist.sh

manifests:
	scripts/render-manifests.sh

# Takes CLUSTER, SIMULATE, RUNTIME, KIND_IMAGE and KIND_CONFIG.
lab:
	@scripts/lab.sh
