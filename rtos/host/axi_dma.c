/* Each unit's AXI DMA in scatter-gather mode, after PG021. It stops the program at any use that
 * the guide leaves undefined. A reply must fit in one descriptor. */
#include <stdlib.h>
#include <string.h>

#include "host.h"
#include "qiattn_registers.h"

#define INTERRUPTS (QI_DMA_DONE_INTERRUPT | QI_DMA_ERROR_INTERRUPT)
#define DESCRIPTOR_BYTES (4 * QI_DMA_DESCRIPTOR_WORDS)
#define MOST_PARTS 4

typedef struct {
    uint32_t control, status, next, tail;
    uint32_t packets_left; /* until the next interrupt */
    bool busy;             /* from a write of the tail until that descriptor is done */
    uint64_t begins_at;    /* NEVER, unless a packet is about to */
    uint32_t parts[MOST_PARTS], part_count;
} channel;

static const channel AFTER_RESET = {
    .control = 1 << QI_DMA_THRESHOLD_AT, .status = QI_DMA_HALTED, .packets_left = 1, .begins_at = NEVER};
static channel channels[UNITS][2];
static struct {
    uint8_t *bytes;
    uint32_t address, size;
} memory;
/* The parts of the packet being sent, joined. */
static uint8_t *packets[UNITS];

void dma_connect(uint8_t *bytes, uint32_t address, uint32_t size) {
    memory.bytes = bytes, memory.address = address, memory.size = size;
    for (int unit = 0; unit < UNITS; unit++) channels[unit][0] = channels[unit][1] = AFTER_RESET;
}

__attribute__((destructor)) static void free_packets(void) {
    for (int unit = 0; unit < UNITS; unit++) free(packets[unit]);
}

/* NULL where there is no memory. */
static void *reach(uint32_t address, uint32_t bytes) {
    const uint32_t offset = address - memory.address;
    return offset > memory.size || bytes > memory.size - offset ? NULL : memory.bytes + offset;
}

static uint32_t *descriptor_at(uint32_t address) {
    uint32_t *words = reach(address, DESCRIPTOR_BYTES);
    if (!words || address % DESCRIPTOR_BYTES) abort();
    return words;
}

static uint32_t threshold(uint32_t control) { return control >> QI_DMA_THRESHOLD_AT & 0xFF; }

static void fail(channel *c, uint32_t error) {
    c->status = QI_DMA_HALTED | error | QI_DMA_ERROR_INTERRUPT;
    c->busy = false;
}

static void begin_soon(channel *c, uint64_t time) {
    c->busy = true;
    c->begins_at = time + host.dma_start;
    kernel_look_again(c->begins_at);
}

/* Reads the descriptors of one packet. Gives 0, or the channel's error. */
static uint32_t begin(int unit, int which, uint64_t cycle) {
    channel *c = &channels[unit][which];
    uint8_t *bytes = NULL;
    uint32_t size = 0;
    if (happens(which == SENDER ? SEND_ERROR : RECEIVE_ERROR)) return QI_DMA_SLAVE_ERROR;
    c->part_count = 0;
    for (bool is_whole = false; !is_whole;) {
        const uint32_t *words = descriptor_at(c->next), order = words[QI_DMA_ORDER_WORD];
        const uint32_t address = words[QI_DMA_BUFFER_WORD], length = order & QI_DMA_LENGTH_MASK;
        if (words[QI_DMA_OUTCOME_WORD] & QI_DMA_COMPLETE) {
            return QI_DMA_INTERNAL_ERROR << QI_DMA_DESCRIPTOR_ERROR_SHIFT;
        }
        if (!length || (address | length) % 8 || c->part_count == MOST_PARTS) abort();
        if (!(bytes = reach(address, length))) return QI_DMA_DECODE_ERROR;
        is_whole = which == RECEIVER || order & QI_DMA_ENDS_PACKET;
        if (which == SENDER) {
            if (!(order & QI_DMA_BEGINS_PACKET) != (size != 0)) abort();
            if (!is_whole && c->next == c->tail) abort();
            packets[unit] = realloc(packets[unit], size + length);
            memcpy(packets[unit] + size, bytes, length);
            bytes = packets[unit];
        }
        size += length;
        c->parts[c->part_count++] = c->next;
        c->next = words[QI_DMA_NEXT_WORD];
    }
    host_units[unit]->begin(unit, which, bytes, size, cycle);
    return 0;
}

void dma_begin_due(uint64_t time, uint64_t cycle) {
    for (int unit = 0; unit < UNITS; unit++) {
        for (int which = SENDER; which <= RECEIVER; which++) {
            channel *c = &channels[unit][which];
            if (c->begins_at > time) continue;
            c->begins_at = NEVER;
            const uint32_t error = begin(unit, which, cycle);
            if (error) fail(c, error);
        }
    }
}

void dma_end(int unit, int which, uint32_t bytes, bool is_whole_packet, uint64_t cycle) {
    channel *c = &channels[unit][which];
    for (uint32_t part = 0; part < c->part_count; part++) {
        uint32_t *words = descriptor_at(c->parts[part]);
        const uint32_t sent = words[QI_DMA_ORDER_WORD] & QI_DMA_LENGTH_MASK;
        const uint32_t received =
            bytes | QI_DMA_BEGINS_PACKET | (is_whole_packet ? QI_DMA_ENDS_PACKET : 0);
        words[QI_DMA_OUTCOME_WORD] = QI_DMA_COMPLETE | (which == SENDER ? sent : received);
    }
    if (is_whole_packet && !--c->packets_left) {
        c->packets_left = threshold(c->control);
        if (!happens(LOST_INTERRUPT)) c->status |= QI_DMA_DONE_INTERRUPT;
    }
    c->busy = false;
    if (c->parts[c->part_count - 1] != c->tail) begin_soon(c, cycle * host.cycle);
}

uint64_t dma_next_beginning(void) {
    uint64_t next = NEVER;
    for (int unit = 0; unit < UNITS; unit++) {
        next = earlier(next, earlier(channels[unit][0].begins_at, channels[unit][1].begins_at));
    }
    return next;
}

bool dma_is_busy(int unit) { return channels[unit][SENDER].busy || channels[unit][RECEIVER].busy; }

bool dma_interrupts(int unit, int which) {
    return channels[unit][which].status & channels[unit][which].control & INTERRUPTS;
}

void dma_write(int unit, uint32_t offset, uint32_t value) {
    channel *c = &channels[unit][offset >= QI_DMA_RECEIVE];
    const bool is_halted = c->status & QI_DMA_HALTED;
    offset %= QI_DMA_RECEIVE;
    if (offset == QI_DMA_CONTROL && value & QI_DMA_RESET) {
        channels[unit][SENDER] = channels[unit][RECEIVER] = AFTER_RESET;
        host_units[unit]->drop_transfers(unit);
    } else if (offset == QI_DMA_CONTROL && threshold(value)) {
        if (threshold(value) != threshold(c->control)) c->packets_left = threshold(value);
        c->control = value;
        if (value & QI_DMA_RUN && c->status == QI_DMA_HALTED) c->status = 0;
    } else if (offset == QI_DMA_STATUS) {
        c->status &= ~(value & INTERRUPTS);
    } else if (offset == QI_DMA_CURRENT && is_halted) {
        c->next = value;
    } else if (offset == QI_DMA_TAIL) {
        c->tail = value;
        if (!is_halted && !c->busy) begin_soon(c, host.now);
    } else {
        abort();
    }
    /* An interrupt that was only masked may now be due. */
    if (c->status & c->control & INTERRUPTS) kernel_look_again(host.now);
}

uint32_t dma_read(int unit, uint32_t offset) {
    const channel *c = &channels[unit][offset >= QI_DMA_RECEIVE];
    switch (offset % QI_DMA_RECEIVE) {
        case QI_DMA_CONTROL: return c->control;
        case QI_DMA_STATUS: return c->status;
        default: abort();
    }
}
