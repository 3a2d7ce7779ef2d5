/* The Verilated core and engine, through the same glue as the rtl backend's. */
#include "glue.h"
#include "host.h"

/* The RTL cannot say when it will finish, so a busy processor looks this often. */
#define LOOK_CYCLES 8

static struct {
    void *simulation;
    Streams *streams;
    void (*run)(void *, uint64_t);
    int64_t (*read)(void *, uint32_t);
    int64_t (*write)(void *, uint32_t, uint32_t);
} glues[UNITS];
/* The size of each channel's transfer, or 0. */
static uint32_t sizes[UNITS][2];

static void begin(int unit, int channel, uint8_t *memory, uint32_t bytes, uint64_t cycle) {
    (void)cycle;
    Streams *s = glues[unit].streams;
    sizes[unit][channel] = bytes;
    if (channel == SENDER) {
        s->source = memory, s->source_beats = bytes / beat_bytes(unit), s->source_tlast = true;
    } else {
        s->sink = memory, s->sink_beats = bytes / beat_bytes(unit), s->sink_ended = false;
    }
}

static void drop_transfers(int unit) {
    sizes[unit][SENDER] = sizes[unit][RECEIVER] = 0;
    glues[unit].streams->source_beats = glues[unit].streams->sink_beats = 0;
}

static bool end_transfers(int unit, uint64_t cycle) {
    const Streams *s = glues[unit].streams;
    uint32_t *size = sizes[unit];
    const bool sent = size[SENDER] && !s->source_beats;
    const bool received = size[RECEIVER] && (s->sink_ended || !s->sink_beats);
    if (sent) {
        dma_end(unit, SENDER, size[SENDER], true, cycle);
        size[SENDER] = 0;
    }
    if (received) {
        const uint32_t unused = (uint32_t)s->sink_beats * beat_bytes(unit);
        dma_end(unit, RECEIVER, size[RECEIVER] - unused, s->sink_ended, cycle);
        size[RECEIVER] = 0;
    }
    return sent || received;
}

static uint64_t run(int unit, uint64_t cycle, uint64_t until) {
    const Streams *s = glues[unit].streams;
    while (!end_transfers(unit, cycle) && cycle < until) {
        /* The glue stops at a reply's end, but not at a request's, which takes a cycle a beat. */
        const uint64_t soonest = s->source_beats ? s->source_beats : NEVER, before = s->cycle;
        glues[unit].run(glues[unit].simulation, earlier(until - cycle, soonest));
        cycle += s->cycle - before;
    }
    return cycle;
}

static uint64_t next_event(int unit, uint64_t cycle) {
    (void)unit;
    return cycle + LOOK_CYCLES;
}

static uint32_t read_register(int unit, uint32_t offset) {
    return (uint32_t)glues[unit].read(glues[unit].simulation, offset);
}

static void write_register(int unit, uint32_t offset, uint32_t value) {
    glues[unit].write(glues[unit].simulation, offset, value);
}

API void host_use_rtl(int unit, void *simulation, Streams *streams,
                      void (*run_cycles)(void *, uint64_t), int64_t (*read)(void *, uint32_t),
                      int64_t (*write)(void *, uint32_t, uint32_t)) {
    static const unit_model model = {
        begin, drop_transfers, run, next_event, read_register, write_register,
    };
    glues[unit].simulation = simulation, glues[unit].streams = streams;
    glues[unit].run = run_cycles, glues[unit].read = read, glues[unit].write = write;
    host_units[unit] = &model;
}
