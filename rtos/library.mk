# Cross-compiles the tasks, the Zynq's board file and the C kernel into libqiattn.a.
# Run it as `make rtos KERNEL_INCLUDE=FOLDER` from the checkout.

KERNEL_CONFIG ?= $(KERNEL_INCLUDE)/../config
# The macro that chooses your port of the kernel. This one is its only ARMv7-A board.
KERNEL_TARGET ?= _IOTE_RZA2M_
CROSS ?= arm-none-eabi-
OUT ?= build/rtos
CPU_FLAGS ?= -mcpu=cortex-a9 -marm -mfloat-abi=soft

FLAGS := $(CPU_FLAGS) -std=gnu11 -O2 -g -ffreestanding -Wall -Wextra -Wconversion -Werror \
	-D$(KERNEL_TARGET) -I"$(OUT)/include" -Ihw/hls \
	-isystem "$(KERNEL_INCLUDE)" -isystem "$(KERNEL_CONFIG)"
SOURCES := $(wildcard rtos/tasks/*.c) rtos/board/zynq.c hw/hls/qiattn_kernel.c

# Always from scratch: it takes two seconds, and the kernel's settings change its structures.
library:
	@test -f "$(KERNEL_INCLUDE)/tk/tkernel.h" || { echo "Name the folder that has the kernel's" \
		"tk/tkernel.h: make rtos KERNEL_INCLUDE=mtkernel_3/include" >&2; exit 1; }
	@rm -f "$(OUT)"/*.o "$(OUT)/libqiattn.a"
	@python -m qiattn.rtos.headers "$(OUT)/include"
	@cp rtos/include/*.h "$(OUT)/include"
	@for source in $(SOURCES); do \
		$(CROSS)gcc $(FLAGS) -c $$source -o "$(OUT)/$$(basename $$source .c).o" || exit; done
	@$(CROSS)ar rcs "$(OUT)/libqiattn.a" "$(OUT)"/*.o
	@echo "Built $(OUT)/libqiattn.a, with its headers in $(OUT)/include"
