/* A unit's timing alone, for long runs. It computes nothing: only a reply's status is written. */
#include <stdlib.h>
#include <string.h>

#include "host.h"
#include "qiattn_registers.h"
#include "qiattn_ring.h"

#define MOST_TILES QI_RING_DEPTH

/* A tile's cycles, from qiattn_sim.rtos.timing. */
typedef struct {
    uint64_t latency;  /* alone in the unit */
    uint64_t interval; /* from one such tile to the next */
    uint64_t lead;     /* by which its input can get ahead of its output */
    uint64_t rows;     /* each takes one of the core's QI_ROWS_IN_FLIGHT places */
} timing;

typedef struct {
    timing cycles;
    uint64_t sent_from, out_at;
} tile;

typedef struct {
    void (*look_up)(const uint8_t *request, uint32_t bytes, timing *found);
    tile tiles[MOST_TILES];
    uint32_t oldest, count, sizes[2];
    uint8_t *reply;
    uint64_t receiving_from, ends[2];
} formula;

static formula formulas[UNITS];

/* When enough rows of the tiles before this one have left for its first to go in. */
static uint64_t first_room(const formula *f, uint32_t place) {
    uint64_t places_left = QI_ROWS_IN_FLIGHT - 1;
    while (place--) {
        const tile *t = &f->tiles[(f->oldest + place) % MOST_TILES];
        if (t->cycles.rows > places_left) {
            return t->out_at - earlier(t->out_at, t->cycles.interval * places_left / t->cycles.rows);
        }
        places_left -= t->cycles.rows;
    }
    return 0;
}

/* Tiles come out in order, and the newest cannot get in much before there is room. */
static void predict(int unit, uint64_t now) {
    formula *f = &formulas[unit];
    uint64_t out = f->sizes[RECEIVER] ? f->receiving_from : now;
    f->ends[SENDER] = f->ends[RECEIVER] = NEVER;
    for (uint32_t place = 0; place < f->count; place++) {
        tile *own = &f->tiles[(f->oldest + place) % MOST_TILES];
        const timing t = own->cycles;
        const uint64_t from = own->sent_from = later(own->sent_from, first_room(f, place));
        own->out_at = out = later(out + t.interval, from + t.latency);
        if (place == 0 && f->sizes[RECEIVER]) f->ends[RECEIVER] = out;
        const uint64_t room_at = out - earlier(out, t.lead);
        const uint64_t all_in_at = from + f->sizes[SENDER] / beat_bytes(unit);
        if (f->sizes[SENDER]) f->ends[SENDER] = later(all_in_at, room_at);
    }
}

static void begin(int unit, int channel, uint8_t *memory, uint32_t bytes, uint64_t cycle) {
    formula *f = &formulas[unit];
    f->sizes[channel] = bytes;
    if (channel == SENDER) {
        if (f->count == MOST_TILES) abort();
        const uint32_t place = (f->oldest + f->count++) % MOST_TILES;
        f->tiles[place].sent_from = cycle;
        f->look_up(memory, bytes, &f->tiles[place].cycles);
    } else {
        f->reply = memory, f->receiving_from = cycle;
    }
    predict(unit, cycle);
}

static void drop_transfers(int unit) {
    formula *f = &formulas[unit];
    f->count = f->sizes[SENDER] = f->sizes[RECEIVER] = 0;
    predict(unit, 0);
}

static uint64_t next_event(int unit, uint64_t cycle) {
    return later(cycle, earlier(formulas[unit].ends[SENDER], formulas[unit].ends[RECEIVER]));
}

static uint64_t run(int unit, uint64_t cycle, uint64_t until) {
    formula *f = &formulas[unit];
    cycle = next_event(unit, cycle);
    if (cycle > until) return until;
    for (int channel = SENDER; channel <= RECEIVER; channel++) {
        if (f->ends[channel] > cycle) continue;
        if (channel == RECEIVER) {
            memset(f->reply + f->sizes[channel] - beat_bytes(unit), 0, beat_bytes(unit));
            f->oldest++, f->count--;
        }
        dma_end(unit, channel, f->sizes[channel], true, cycle);
        f->sizes[channel] = 0, f->ends[channel] = NEVER;
    }
    return cycle;
}

static uint32_t read_register(int unit, uint32_t offset) {
    const uint32_t major = unit == CORE ? QI_CORE_VERSION_MAJOR : QI_ENGINE_VERSION_MAJOR;
    switch (offset) {
        case QI_REG_ID: return unit == CORE ? QI_CORE_ID : QI_ENGINE_ID;
        case QI_REG_VERSION: return major << QI_VERSION_MAJOR_AT;
        case QI_REG_GEOMETRY: return QI_LANES << QI_GEOMETRY_LANES_AT | QI_LONGEST_ROW;
        default: return 0;
    }
}

static void write_register(int unit, uint32_t offset, uint32_t value) {
    (void)unit, (void)offset, (void)value;
}

API void host_use_formula(int unit, void (*timing_of)(const uint8_t *, uint32_t, timing *)) {
    static const unit_model model = {
        begin, drop_transfers, run, next_event, read_register, write_register,
    };
    formulas[unit].look_up = timing_of;
    drop_transfers(unit);
    host_units[unit] = &model;
}
