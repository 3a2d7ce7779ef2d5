/* The Zynq-7000, under the kernel's ARMv7-A port. */
#include "qiattn_board.h"

#define GLOBAL_TIMER_LOW 0xF8F00200u
#define GLOBAL_TIMER_HIGH 0xF8F00204u
#define GLOBAL_TIMER_CONTROL 0xF8F00208u
#define PRESCALER_AT 8
#define INTERRUPT_TARGETS 0xF8F01800u /* a byte for each line, with a bit for each processor */
#define INTERRUPT_LEVEL 8

uint32_t qi_board_read(uint32_t address) { return *(volatile uint32_t *)(uintptr_t)address; }

void qi_board_write(uint32_t address, uint32_t value) {
    *(volatile uint32_t *)(uintptr_t)address = value;
}

void qi_board_barrier(void) { __asm__ volatile("dsb" ::: "memory"); }

uint32_t qi_board_start_clock(void) {
    /* Linux may be using it on the other core, so only the enable is touched. Linux also sets the
     * prescaler, which then halves the rate. */
    const uint32_t control = qi_board_read(GLOBAL_TIMER_CONTROL);
    qi_board_write(GLOBAL_TIMER_CONTROL, control | 1);
    return (control >> PRESCALER_AT & 0xFF) + 1;
}

uint64_t qi_board_now(void) {
    const uint32_t before = qi_board_read(GLOBAL_TIMER_HIGH);
    const uint32_t low = qi_board_read(GLOBAL_TIMER_LOW);
    const uint32_t after = qi_board_read(GLOBAL_TIMER_HIGH);
    /* If the low word wrapped meanwhile, the moment of wrapping is within this call. */
    return (uint64_t)after << 32 | (before == after ? low : 0);
}

void qi_board_enable_interrupt(UINT number, BOOL is_level) {
    /* The kernel's port, and Linux, send every line to processor 0, which may be the other one.
     * Line 0's byte always names the processor that reads it. */
    volatile uint8_t *targets = (volatile uint8_t *)(uintptr_t)INTERRUPT_TARGETS;
    targets[number] = targets[0];
    SetIntMode(number, is_level ? IM_LEVEL : IM_EDGE);
    EnableInt(number, INTERRUPT_LEVEL);
}

void qi_board_end_interrupt(UINT number) { EndOfInt(number); }
