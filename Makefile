# Every target does its own set-up. `make help` lists them.

# PYTHON=/path/to/python3 makes .venv from that one, in place of the one in .python-version.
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

# What comes from Debian.
SIMULATOR_PACKAGES := g++ perl
TEST_PACKAGES := $(SIMULATOR_PACKAGES) gcc iverilog procps tcl \
	gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm qemu-user-static mmdebstrap \
	debian-archive-keyring

# In the order given: the testbenches are the longest files, so they start first.
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.DEFAULT_GOAL := help
.PHONY: help setup demo test quick sim synth formal soak bitstream board-files rtos hls bench lint
.PHONY: verilator tools test-tools vivado
# Each step of a set-up needs those before it.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' Makefile

setup: tools .venv/.installed ## Create .venv; fetch Verilator and Yosys unless PATH has recent ones

demo: verilator .venv/.demo-installed ## Run a pretrained language model through the simulated core and engine
	@$(RUN) qiattn demo

test: test-tools setup .board/.installed .armhf/.installed ## Run every test, the cocotb testbenches included
	$(RUN) pytest sim/tb tests $(IN_PARALLEL) $(ARGS)

quick: setup ## Run the tests that are not slow, in under two minutes
	$(RUN) pytest tests -m "not slow" $(ARGS)

sim: setup ## Run the cocotb testbenches; WAVES=1 writes traces
	$(RUN) pytest sim/tb $(ARGS)

synth: setup ## Estimate the area and logic delay of each core and of the engine, with Yosys
	@$(RUN) python -m qiattn_hw.synth $(ARGS)

formal: setup ## Prove the handshakes, the engine's window, and that no queue overflows
	@$(RUN) python -m qiattn_hw.formal $(ARGS)

soak: setup ## Compare the core and the engine with their models, on random tiles
	@$(RUN) python -m qiattn_sim.soak $(ARGS)

bitstream: vivado .venv/.installed ## Build the overlay with Vivado; BOARD=pynq-z2 or pynq-z1, MHZ=150
	@$(RUN) python -m qiattn_hw.bitstream $(BOARD:%=--board %) $(MHZ:%=--mhz %) $(ARGS)

board-files: .venv/.installed ## Gather all that a board with no internet needs, in build/board
	@scripts/board-files.sh .venv/bin/pip build/board/wheels
	@cp sw/notebooks/*.ipynb build/board
	@cp build/qiattn.bit build/qiattn.hwh build/board 2>/dev/null || \
		echo "There is no overlay in build/ yet: run make bitstream, and then this again"

rtos: .venv/.installed ## Cross-compile the firmware; KERNEL_INCLUDE=your kernel's include folder
	$(call need,$(or $(CROSS),arm-none-eabi-)gcc,apt install gcc-arm-none-eabi libnewlib-arm-none-eabi)
	@$(RUN) $(MAKE) --no-print-directory -f rtos/library.mk

hls: .venv/.installed ## Synthesise the C kernel with Vitis HLS
	@$(RUN) $(MAKE) --no-print-directory -C hw/hls

bench: setup ## Produce the headline figures and a report, in 20 minutes; TEXT=a book adds the search and the engine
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

test-tools:
	@scripts/setup-system.sh $(TEST_PACKAGES)

vivado:
	$(call need,vivado,install Vivado 2022.1 or 2024.1 and source its settings64.sh)

.venv/.demo-installed: pyproject.toml constraints.txt
	@scripts/setup-venv.sh "$(VENV)" demo "$(PYTHON)"
	@touch $@

# The dev extra includes the demo's.
.venv/.installed: pyproject.toml constraints.txt
	@scripts/setup-venv.sh "$(VENV)" dev "$(PYTHON)"
	@touch $@ .venv/.demo-installed

# An environment like the board's, for the driver's tests.
.board/.installed: pyproject.toml constraints.txt scripts/setup-board-env.sh scripts/board-files.sh
	@scripts/setup-board-env.sh "$(CURDIR)/.board"
	@touch $@

# The board's processor, for the base install's tests.
.armhf/.installed: scripts/setup-armhf-env.sh scripts/board-files.sh | .venv/.installed
	@scripts/setup-armhf-env.sh .venv/bin/pip "$(CURDIR)/.armhf"
	@touch $@
