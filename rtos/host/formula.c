/* The core's timing alone, for long runs. It computes nothing: only a reply's status is written. */
#include <stdlib.h>
#include <string.h>

#include "host.h"
#include "qiattn_registers.h"
#include "qiattn_tile.h"

#define BEAT_BYTES (2 * QI_LANES)
#define MOST_TILES QI_ROWS_IN_FLIGHT

/* A tile's cycles, from qiattn.latency. */
typedef struct {
    uint64_t latency;  /* alone in the core */
    uint64_t interval; /* from one such tile to the next */
    uint64_t lead;     /* by which its input can get ahead of its output */
} timing;

static void (*look_up)(const uint8_t *request, uint32_t bytes, timing *found);
static struct {
    timing cycles;
    uint64_t sent_from;
} tiles[MOST_TILES];
static uint32_t oldest, count, sizes[2];
static uint8_t *reply;
static uint64_t receiving_from, ends[2] = {NEVER, NEVER};

/* Tiles come out in order, and the newest cannot get in much before there is room. */
static void predict(uint64_t now) {
    uint64_t out = sizes[RECEIVER] ? receiving_from : now;
    ends[SENDER] = ends[RECEIVER] = NEVER;
    for (uint32_t place = 0; place < count; place++) {
        const timing t = tiles[(oldest + place) % MOST_TILES].cycles;
        const uint64_t from = tiles[(oldest + place) % MOST_TILES].sent_from;
        out = later(out + t.interval, from + t.latency);
        if (place == 0 && sizes[RECEIVER]) ends[RECEIVER] = out;
        const uint64_t room_at = out - earlier(out, t.lead);
        if (sizes[SENDER]) ends[SENDER] = later(from + sizes[SENDER] / BEAT_BYTES, room_at);
    }
}

static void begin(int channel, uint8_t *memory, uint32_t bytes, uint64_t cycle) {
    sizes[channel] = bytes;
    if (channel == SENDER) {
        if (count == MOST_TILES) abort();
        const uint32_t place = (oldest + count++) % MOST_TILES;
        tiles[place].sent_from = cycle;
        look_up(memory, bytes, &tiles[place].cycles);
    } else {
        reply = memory, receiving_from = cycle;
    }
    predict(cycle);
}

static void drop_transfers(void) {
    count = sizes[SENDER] = sizes[RECEIVER] = 0;
    predict(0);
}

static uint64_t next_event(uint64_t cycle) {
    return later(cycle, earlier(ends[SENDER], ends[RECEIVER]));
}

static uint64_t run(uint64_t cycle, uint64_t until) {
    cycle = next_event(cycle);
    if (cycle > until) return until;
    for (int channel = SENDER; channel <= RECEIVER; channel++) {
        if (ends[channel] > cycle) continue;
        if (channel == RECEIVER) {
            memset(reply + sizes[channel] - BEAT_BYTES, 0, BEAT_BYTES);
            oldest++, count--;
        }
        dma_end(channel, sizes[channel], true);
        sizes[channel] = 0, ends[channel] = NEVER;
    }
    return cycle;
}

static uint32_t read_register(uint32_t offset) {
    switch (offset) {
        case QI_REG_ID: return QI_CORE_ID;
        case QI_REG_VERSION: return QI_CORE_VERSION_MAJOR << QI_VERSION_MAJOR_AT;
        case QI_REG_GEOMETRY: return QI_LANES << QI_GEOMETRY_LANES_AT | QI_LONGEST_ROW;
        default: return 0;
    }
}

static void write_register(uint32_t offset, uint32_t value) { (void)offset, (void)value; }

API void host_use_formula(void (*timing_of)(const uint8_t *, uint32_t, timing *)) {
    static const core_model model = {
        begin, drop_transfers, run, next_event, read_register, write_register,
    };
    look_up = timing_of;
    host_core = &model;
}
