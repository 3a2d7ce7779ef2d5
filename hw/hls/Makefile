# C simulation, synthesis and export with Vitis HLS. `python` must have qiattn installed.

BUILD := ../../build/hls
MHZ ?= $(shell python -c 'from qiattn.board import design; print(design.DEFAULT_CLOCK_MHZ)')

# Recent releases have only vitis-run.
found = $(shell command -v $(1))
VITIS := $(if $(call found,vitis_hls),vitis_hls -f,$(if $(call found,vitis-run),vitis-run --mode hls --tcl))

.PHONY: all
all:
	$(if $(VITIS),,$(error Vitis HLS is needed: install it and source its settings64.sh))
	python -m qiattn.rtos.headers "$(BUILD)"
	python vectors.py "$(BUILD)"
	rm -f "$(BUILD)/qiattn_top.zip"
	cd "$(BUILD)" && QIATTN_MHZ=$(MHZ) $(VITIS) "$(CURDIR)/run.tcl"
	@test -f "$(BUILD)/qiattn_top.zip" || { echo "Vitis exported no IP: see its log" >&2; exit 1; }
