# Every target does its own set-up. docs/contributing.md says more.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODELS ?= server/clinfer_server/cli/digits/digits.onnx
DRIVERS ?= rusticl pocl
# The usual options would leave tests/opencl/drivers out.
DRIVER_TESTS := -o addopts=--import-mode=importlib -m drivers tests/opencl
LIGHT := $(VENV)/light-client
LIGHT_TOOLS := pytest pytest-timeout hypothesis psutil prometheus-client
INSTALL := tools/install-packages.sh

export ORT_DISABLE_TELEMETRY := 1

.PHONY: help demo test test-client test-deploy test-drivers test-large lab fuzz soak conformance lint format chart lock device

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: device  ## Serve a small network, and call it inline and through shared memory
	@$(BIN)/clinfer demo

test: device $(VENV)/.dev  ## Run the tests
	@command -v cc >/dev/null || $(INSTALL) "A test compiles the C example" gcc libc6-dev
	@command -v openssl >/dev/null || $(INSTALL) "A test makes certificates" openssl
	$(if $(ARGS),,$(BIN)/python -m pytest tests/oip)
	$(BIN)/python -m pytest $(ARGS)

test-client: device $(VENV)/.dev  ## Test the client by itself, on the oldest grpcio, protobuf and NumPy that it allows
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LIGHT)
	$(BIN)/uv pip install --quiet --python $(LIGHT) --resolution lowest-direct --editable client
	$(BIN)/uv pip install --quiet --python $(LIGHT) --constraint requirements.lock $(LIGHT_TOOLS)
	SERVER_PYTHON=$(abspath $(BIN))/python $(LIGHT)/bin/python -m pytest tests/light_client $(ARGS)

test-deploy: device $(VENV)/.dev $(VENV)/kserve  ## Test deploy/ and the wheel; needs prometheus, haproxy and systemd
	$(BIN)/python -m pytest tests/deploy $(ARGS)

test-drivers: $(VENV)/.dev  ## Run a sample of each named device's kernels on other DRIVERS; needs micromamba
	for driver in $(DRIVERS); do \
		$(BIN)/python -m tools.lab.drivers $$driver -m pytest $(DRIVER_TESTS) $(ARGS) || exit; \
	done

lab: $(VENV)/.runtime  ## Put the kernels of MODELS through Mali's, Adreno's, Intel's, AMD's and the Pi's compilers
	$(BIN)/python -m tools.lab.kernels $(MODELS) $(ARGS)

test-large: device $(VENV)/.dev  ## Test with a 1 GB model, and with ten times the usual graph, tensor and clients
	$(BIN)/python -m pytest tests/large -s $(ARGS)

fuzz: device $(VENV)/.dev  ## Run the parsers' property tests and the stateful test for longer, with a new seed
	$(BIN)/python -m pytest --hypothesis-profile long --timeout 0 $(ARGS) \
		tests/security/test_fuzz.py tests/security/test_stateful.py tests/serving/test_wire.py

soak: device $(VENV)/.dev  ## Check 1,000,000 requests while clients are killed; ARGS=50000 is a short form
	$(BIN)/python -m tests.soak $(ARGS)

conformance: device $(VENV)/.dev  ## Run ONNX's own operator tests on the OpenCL backend
	$(BIN)/python -m tests.conformance $(ARGS)

lint: $(VENV)/.dev  ## Check style, types, import layers and the generated stubs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check

format: $(VENV)/.dev  ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

chart: $(VENV)/.dev  ## Draw the README's chart from the tables in docs/benchmarks
	$(BIN)/python -m tools.draw_chart

lock: | $(BIN)/uv  ## Bring requirements.lock in line with pyproject.toml; ARGS=--upgrade moves the pins
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --quiet --output-file requirements.lock $(ARGS)

device: $(VENV)/.runtime
	@$(BIN)/clinfer devices || { \
		$(INSTALL) "No OpenCL device works, and PoCL makes one of the CPU" pocl-opencl-icd && $(BIN)/clinfer devices; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "clinfer needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || $(INSTALL) "This Python cannot make virtual environments" \
		$$($(PYTHON) -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

$(VENV)/.runtime: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing clinfer and its dependencies in $(VENV), which takes a minute"
	@$(BIN)/pip install --quiet --constraint requirements.lock --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet --requirement requirements.lock
	@touch $@

# A test reads KServe's schema from its SDK, and has no use for the SDK's many dependencies.
$(VENV)/kserve: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ kserve==0.21.0
