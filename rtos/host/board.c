/* The board file for a PC: the global timer, the interrupt lines, and an AXI DMA after PG021. */
#include <stdlib.h>

#include "host.h"
#include "qiattn_board.h"
#include "qiattn_registers.h"
#include "qiattn_rtos.h"

#define INTERRUPTS (QI_DMA_DONE_INTERRUPT | QI_DMA_ERROR_INTERRUPT)
#define CORE_REGISTER_BYTES 256

typedef struct {
    uint32_t control, status, address, length;
    bool busy;
    uint64_t begins_at; /* NEVER, unless it is about to */
} channel;

static const channel AFTER_RESET = {.status = QI_DMA_HALTED, .begins_at = NEVER};
static const UINT LINES[] = {[SENDER] = QI_IRQ_SEND, [RECEIVER] = QI_IRQ_RECEIVE};

const core_model *host_core;
static qi_config config;
static channel channels[2];
static uint64_t cycle;
static bool hung, doorbell, listening;

static bool happens(enum mishap mishap) {
    const bool due = host.mishaps & mishap;
    host.mishaps &= ~(uint64_t)mishap;
    return due;
}

static void fail(channel *c, uint32_t error) {
    c->status = QI_DMA_HALTED | error | QI_DMA_ERROR_INTERRUPT;
    c->busy = false;
}

void dma_end(int which, uint32_t bytes, bool is_whole_packet) {
    channel *c = &channels[which];
    if (!is_whole_packet) {
        fail(c, QI_DMA_INTERNAL_ERROR);
        return;
    }
    c->status |= QI_DMA_IDLE | (happens(LOST_INTERRUPT) ? 0 : QI_DMA_DONE_INTERRUPT);
    c->length = bytes;
    c->busy = false;
}

static void begin(int which) {
    channel *c = &channels[which];
    const uint32_t offset = c->address - config.region_address;
    c->begins_at = NEVER;
    if (offset > config.region_bytes || c->length > config.region_bytes - offset) {
        fail(c, QI_DMA_DECODE_ERROR);
    } else if (happens(which == SENDER ? SEND_ERROR : RECEIVE_ERROR)) {
        fail(c, QI_DMA_SLAVE_ERROR);
    } else {
        host_core->begin(which, (uint8_t *)config.region + offset, c->length, cycle);
    }
}

static uint64_t next_beginning(void) {
    return earlier(channels[SENDER].begins_at, channels[RECEIVER].begins_at);
}

static bool is_working(void) { return !hung && (channels[SENDER].busy || channels[RECEIVER].busy); }

uint64_t hardware_run(uint64_t until) {
    const uint64_t stop = earlier(until, next_beginning()), last_cycle = stop / host.cycle;
    if (is_working() && !(hung = happens(HANG) || host.mishaps & DEAD_CORE)) {
        cycle = host_core->run(cycle, last_cycle);
        if (cycle < last_cycle) return cycle * host.cycle;
    }
    cycle = last_cycle;
    for (int which = SENDER; which <= RECEIVER; which++) {
        if (channels[which].begins_at <= stop) begin(which);
    }
    return stop;
}

uint64_t hardware_next_event(void) {
    const uint64_t core_cycle = is_working() ? host_core->next_event(cycle) : NEVER;
    return earlier(next_beginning(), core_cycle == NEVER ? NEVER : core_cycle * host.cycle);
}

int hardware_take_interrupt(void) {
    if (!listening) return -1;
    for (int which = SENDER; which <= RECEIVER; which++) {
        if (channels[which].status & channels[which].control & INTERRUPTS) return (int)LINES[which];
    }
    const bool rung = doorbell;
    doorbell = false;
    return rung ? QI_RING_DOORBELL : -1;
}

static void write_dma(channel *c, uint32_t offset, uint32_t value) {
    if (offset == QI_DMA_CONTROL && value & QI_DMA_RESET) {
        channels[SENDER] = channels[RECEIVER] = AFTER_RESET;
        host_core->drop_transfers();
    } else if (offset == QI_DMA_CONTROL) {
        c->control = value;
        if (value & QI_DMA_RUN && c->status == QI_DMA_HALTED) c->status = 0;
    } else if (offset == QI_DMA_STATUS) {
        c->status &= ~(value & INTERRUPTS);
    } else if (offset == QI_DMA_ADDRESS) {
        c->address = value;
    } else if (offset == QI_DMA_LENGTH && !(c->status & QI_DMA_HALTED)) {
        /* PG021 leaves each of these undefined. */
        if (c->busy || !value || value >> QI_DMA_LENGTH_BITS || c->address % 8) abort();
        c->length = value;
        c->status &= ~(uint32_t)QI_DMA_IDLE;
        c->busy = true;
        c->begins_at = host.now + host.dma_start;
        kernel_look_again(c->begins_at);
    }
}

void qi_board_write(uint32_t address, uint32_t value) {
    kernel_spend(host.register_access);
    const uint32_t offset = address - QI_DMA_BASE;
    if (address - QI_CORE_ADDRESS < CORE_REGISTER_BYTES) {
        if (address == QI_CORE_ADDRESS + QI_REG_CONTROL) hung = false;
        host_core->write(address - QI_CORE_ADDRESS, value);
    } else {
        write_dma(&channels[offset >= QI_DMA_RECEIVE], offset % QI_DMA_RECEIVE, value);
    }
}

uint32_t qi_board_read(uint32_t address) {
    kernel_spend(host.register_access);
    const uint32_t offset = address - QI_DMA_BASE;
    if (address - QI_CORE_ADDRESS < CORE_REGISTER_BYTES) {
        return host_core->read(address - QI_CORE_ADDRESS);
    }
    const channel *c = &channels[offset >= QI_DMA_RECEIVE];
    switch (offset % QI_DMA_RECEIVE) {
        case QI_DMA_CONTROL: return c->control;
        case QI_DMA_STATUS: return c->status;
        case QI_DMA_LENGTH: return c->length;
        default: abort();
    }
}

API uint64_t host_ticks(void) {
    const uint64_t rate = config.ticks_per_ms;
    return host.now / MILLISECOND * rate + host.now % MILLISECOND * rate / MILLISECOND;
}

uint64_t qi_board_now(void) {
    kernel_spend(host.register_access);
    return host_ticks();
}

void qi_board_start_clock(void) {}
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
API ER host_start(void *region, uint32_t region_bytes, uint32_t policy, uint32_t slice_cycles) {
    config = (qi_config)QI_DEFAULT_CONFIG;
    config.region = region;
    config.region_bytes = region_bytes;
    config.region_address = 0x10000000;
    config.policy = policy;
    config.cycles_per_ms = (uint32_t)(MILLISECOND / host.cycle);
    if (slice_cycles) config.slice_cycles = slice_cycles;
    channels[SENDER] = channels[RECEIVER] = AFTER_RESET;
    kernel_boot(first_task);
    kernel_run(NEVER, &started);
    return start_result;
}
