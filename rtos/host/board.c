/* The board file for a PC: the global timer, the interrupt lines, and the addresses of the rest. */
#include <stdlib.h>

#include "host.h"
#include "qiattn_board.h"
#include "qiattn_registers.h"
#include "qiattn_rtos.h"

#define REGISTER_BYTES 256

static const struct {
    uint32_t registers, dma;
    int lines[2];
    enum mishap death;
} WIRING[UNITS] = {
    {QI_CORE_ADDRESS, QI_CORE_DMA_ADDRESS, {QI_IRQ_SEND, QI_IRQ_RECEIVE}, DEAD_CORE},
    {QI_ENGINE_ADDRESS, QI_ENGINE_DMA_ADDRESS, {QI_IRQ_ENGINE_SEND, QI_IRQ_ENGINE_RECEIVE}, DEAD_ENGINE},
};

const unit_model *host_units[UNITS];
static qi_config config;
static uint64_t cycle;
static bool hung[UNITS], doorbell, listening;

/* The unit that has a transfer and has not hung, or -1. */
static int working_unit(void) {
    /* Their times would be wrong together, as nothing here shares out the memory's bandwidth. */
    if (dma_is_busy(CORE) && dma_is_busy(ENGINE)) abort();
    const int unit = dma_is_busy(ENGINE) ? ENGINE : CORE;
    return dma_is_busy(unit) && !hung[unit] ? unit : -1;
}

uint64_t hardware_run(uint64_t until) {
    const uint64_t stop = earlier(until, dma_next_beginning()), last_cycle = stop / host.cycle;
    const int unit = working_unit();
    if (unit >= 0 && !(hung[unit] = happens(HANG) || host.mishaps & WIRING[unit].death)) {
        cycle = host_units[unit]->run(unit, cycle, last_cycle);
        if (cycle < last_cycle) return cycle * host.cycle;
    }
    cycle = last_cycle;
    dma_begin_due(stop, cycle);
    return stop;
}

uint64_t hardware_next_event(void) {
    const int unit = working_unit();
    const uint64_t next = unit < 0 ? NEVER : host_units[unit]->next_event(unit, cycle);
    return earlier(dma_next_beginning(), next == NEVER ? NEVER : next * host.cycle);
}

int hardware_take_interrupt(void) {
    if (!listening) return -1;
    for (int unit = 0; unit < UNITS; unit++) {
        for (int channel = SENDER; channel <= RECEIVER; channel++) {
            if (dma_interrupts(unit, channel)) return WIRING[unit].lines[channel];
        }
    }
    const bool rung = doorbell;
    doorbell = false;
    return rung ? QI_RING_DOORBELL : -1;
}

/* The unit that has this address, among its own registers or its DMA's. */
static int decode(uint32_t address) {
    kernel_spend(host.register_access);
    for (int unit = 0; unit < UNITS; unit++) {
        if (address - WIRING[unit].registers < REGISTER_BYTES) return unit;
        if (address - WIRING[unit].dma < REGISTER_BYTES) return unit;
    }
    abort();
}

void qi_board_write(uint32_t address, uint32_t value) {
    const int unit = decode(address);
    const uint32_t offset = address - WIRING[unit].registers;
    if (!host_units[unit]) return;
    if (offset >= REGISTER_BYTES) {
        dma_write(unit, address - WIRING[unit].dma, value);
        return;
    }
    if (offset == QI_REG_CONTROL) hung[unit] = false;
    host_units[unit]->write(unit, offset, value);
}

uint32_t qi_board_read(uint32_t address) {
    const int unit = decode(address);
    const uint32_t offset = address - WIRING[unit].registers;
    if (!host_units[unit]) return 0;
    if (offset >= REGISTER_BYTES) return dma_read(unit, address - WIRING[unit].dma);
    return host_units[unit]->read(unit, offset);
}

API uint64_t host_ticks(void) {
    const uint64_t rate = config.ticks_per_ms / host.prescale;
    return host.now / MILLISECOND * rate + host.now % MILLISECOND * rate / MILLISECOND;
}

uint64_t qi_board_now(void) {
    kernel_spend(host.register_access);
    return host_ticks();
}

uint32_t qi_board_start_clock(void) { return (uint32_t)host.prescale; }
void qi_board_barrier(void) {}
void qi_board_end_interrupt(UINT number) { (void)number; }

void qi_board_enable_interrupt(UINT number, BOOL is_level) {
    (void)number, (void)is_level;
    listening = true;
}

API void host_ring_doorbell(void) { doorbell |= !happens(LOST_INTERRUPT); }

/* Runs until then, or until a tile is answered. */
API void host_run(uint64_t until) { kernel_run(until, &((qi_shared *)config.region)->answered); }

static ER start_result;
static uint32_t started;

static void first_task(void) {
    start_result = qi_start(&config);
    started = 1;
    for (;;) tk_slp_tsk(TMO_FEVR);
}

/* Boots with the firmware's defaults but for these. A zero slice keeps the default too. */
API ER host_start(void *region, uint32_t address, uint32_t region_bytes, uint32_t cache_bytes,
                  uint32_t policy, uint32_t slice_cycles) {
    config = (qi_config)QI_DEFAULT_CONFIG;
    config.region = region;
    config.region_bytes = region_bytes;
    config.region_address = address;
    config.cache_bytes = cache_bytes;
    config.policy = policy;
    config.cycles_per_ms = (uint32_t)(MILLISECOND / host.cycle);
    if (slice_cycles) config.slice_cycles = slice_cycles;
    dma_connect(region, address, region_bytes);
    kernel_boot(first_task);
    kernel_run(NEVER, &started);
    return start_result;
}
