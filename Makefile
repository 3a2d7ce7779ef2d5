# Every target does its own set-up. `make help` lists them.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
TOOLS := $(CURDIR)/.tools

# The conda environment has a Python of its own, so it goes last. Its chosen/ folder links only
# the tools that must win over older ones on PATH.
RUN := PATH="$(VENV)/bin:$(TOOLS)/chosen:$$PATH:$(TOOLS)/bin"

# $(call need,PROGRAM,what to do) stops with one line if PROGRAM is missing.
need = @$(RUN) sh -c 'command -v $(1)' >/dev/null || { echo "$(1) is needed: $(2)" >&2; exit 1; }

# What comes from conda-forge, because Debian's versions are too old.
VERILATOR := 'verilator>=5.036'
YOSYS := 'yosys>=0.60'

# What comes from Debian. Its Python packages are of no use to a Python that PYTHON= names.
for_python3 = $(if $(filter python3,$(PYTHON)),$(1))
VENV_PACKAGES := $(call for_python3,python3-venv)
SIMULATOR_PACKAGES := $(VENV_PACKAGES) g++ perl
COCOTB_PACKAGES := $(SIMULATOR_PACKAGES) $(call for_python3,libpython3-dev)
TEST_PACKAGES := $(COCOTB_PACKAGES) gcc procps tcl \
	gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm

.DEFAULT_GOAL := help
.PHONY: help setup demo test quick sim synth formal soak bitstream rtos hls bench lint
.PHONY: verilator tools cocotb-tools test-tools vivado
# Each step of a set-up needs those before it.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-9s %s\n", $$1, $$2 }' Makefile

setup: tools .venv/.installed ## Create .venv; fetch Verilator and Yosys unless PATH has recent ones

demo: verilator .venv/.demo-installed ## Run a pretrained language model through the simulated core
	@$(RUN) qiattn demo

test: test-tools setup .board/.installed ## Run every test, the cocotb testbenches included
	$(RUN) pytest tests sim/tb $(ARGS)

quick: setup ## Run the tests that are not slow, in under two minutes
	$(RUN) pytest tests -m "not slow" $(ARGS)

sim: cocotb-tools setup ## Run the cocotb testbenches; WAVES=1 writes traces
	$(RUN) pytest sim/tb $(ARGS)

synth: setup ## Estimate area and logic delay for each lane count, with Yosys
	@$(RUN) python -m qiattn_hw.synth $(ARGS)

formal: setup ## Prove the handshakes, and that no queue overflows
	@$(RUN) python -m qiattn_hw.formal $(ARGS)

soak: setup ## Compare the RTL with the model on a billion random logits
	@$(RUN) python -m qiattn_sim.soak $(ARGS)

bitstream: vivado .venv/.installed ## Build the overlay with Vivado; BOARD=pynq-z2 or pynq-z1, MHZ=150
	@$(RUN) python -m qiattn_hw.bitstream $(BOARD:%=--board %) $(MHZ:%=--mhz %) $(ARGS)

rtos: .venv/.installed ## Cross-compile the firmware; KERNEL_INCLUDE=your kernel's include folder
	$(call need,$(or $(CROSS),arm-none-eabi-)gcc,apt install gcc-arm-none-eabi libnewlib-arm-none-eabi)
	@$(RUN) $(MAKE) --no-print-directory -f rtos/library.mk

hls: .venv/.installed ## Synthesise the C kernel with Vitis HLS
	@$(RUN) $(MAKE) --no-print-directory -C hw/hls

bench: setup ## Produce the headline figures and a report, in 20 minutes; TEXT=a book adds 15 for the search
	@.venv/bin/pip install --quiet --constraint constraints.txt pennylane
	@$(RUN) scripts/bench.sh "build/bench-$$(date +%Y%m%d-%H%M%S)" $(if $(TEXT),"$(TEXT)")

lint: .venv/.installed ## Check style, formatting, types and the direction of imports
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

# No stamps: the checks are instant, and what is on PATH can change between runs.
verilator:
	@scripts/setup-system.sh $(SIMULATOR_PACKAGES)
	@scripts/setup-tools.sh "$(TOOLS)" $(VERILATOR)

tools: verilator
	@scripts/setup-tools.sh "$(TOOLS)" $(YOSYS)

cocotb-tools:
	@scripts/setup-system.sh $(COCOTB_PACKAGES)

test-tools:
	@scripts/setup-system.sh $(TEST_PACKAGES)

vivado:
	$(call need,vivado,install Vivado 2022.1 or 2024.1 and source its settings64.sh)

.venv/.demo-installed: pyproject.toml constraints.txt
	@scripts/setup-system.sh $(VENV_PACKAGES)
	@scripts/setup-venv.sh "$(PYTHON)" "$(VENV)" demo
	@touch $@

# The dev extra includes the demo's.
.venv/.installed: pyproject.toml constraints.txt
	@scripts/setup-system.sh $(VENV_PACKAGES)
	@scripts/setup-venv.sh "$(PYTHON)" "$(VENV)" dev
	@touch $@ .venv/.demo-installed

# An environment like the board's, for the driver's tests.
.board/.installed: pyproject.toml constraints.txt scripts/setup-board-env.sh
	@scripts/setup-board-env.sh "$(CURDIR)/.board"
	@touch $@
