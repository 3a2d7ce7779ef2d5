/* The Verilated core, through the same glue as the rtl backend's. */
#include "glue.h"
#include "host.h"
#include "qiattn_tile.h"

#define BEAT_BYTES (2 * QI_LANES)
/* The RTL cannot say when it will finish, so a busy processor looks this often. */
#define LOOK_CYCLES 8

static struct {
    void *simulation;
    Streams *streams;
    void (*run)(void *, uint64_t);
    int64_t (*read)(void *, uint32_t);
    int64_t (*write)(void *, uint32_t, uint32_t);
} glue;
/* The size of each channel's transfer, or 0. */
static uint32_t sizes[2];

static void begin(int channel, uint8_t *memory, uint32_t bytes, uint64_t cycle) {
    (void)cycle;
    Streams *s = glue.streams;
    sizes[channel] = bytes;
    if (channel == SENDER) {
        s->source = memory, s->source_beats = bytes / BEAT_BYTES, s->source_tlast = true;
    } else {
        s->sink = memory, s->sink_beats = bytes / BEAT_BYTES, s->sink_ended = false;
    }
}

static void drop_transfers(void) {
    sizes[SENDER] = sizes[RECEIVER] = 0;
    glue.streams->source_beats = glue.streams->sink_beats = 0;
}

static bool end_transfers(void) {
    const Streams *s = glue.streams;
    const bool sent = sizes[SENDER] && !s->source_beats;
    const bool received = sizes[RECEIVER] && (s->sink_ended || !s->sink_beats);
    if (sent) {
        dma_end(SENDER, sizes[SENDER], true);
        sizes[SENDER] = 0;
    }
    if (received) {
        dma_end(RECEIVER, sizes[RECEIVER] - (uint32_t)s->sink_beats * BEAT_BYTES, s->sink_ended);
        sizes[RECEIVER] = 0;
    }
    return sent || received;
}

static uint64_t run(uint64_t cycle, uint64_t until) {
    const Streams *s = glue.streams;
    while (!end_transfers() && cycle < until) {
        /* The glue stops at a reply's end, but not at a request's, which takes a cycle a beat. */
        const uint64_t soonest = s->source_beats ? s->source_beats : NEVER, before = s->cycle;
        glue.run(glue.simulation, earlier(until - cycle, soonest));
        cycle += s->cycle - before;
    }
    return cycle;
}

static uint64_t next_event(uint64_t cycle) { return cycle + LOOK_CYCLES; }

static uint32_t read_register(uint32_t offset) {
    return (uint32_t)glue.read(glue.simulation, offset);
}

static void write_register(uint32_t offset, uint32_t value) {
    glue.write(glue.simulation, offset, value);
}

API void host_use_rtl(void *simulation, Streams *streams, void (*run_cycles)(void *, uint64_t),
                      int64_t (*read)(void *, uint32_t),
                      int64_t (*write)(void *, uint32_t, uint32_t)) {
    static const core_model model = {
        begin, drop_transfers, run, next_event, read_register, write_register,
    };
    glue.simulation = simulation, glue.streams = streams;
    glue.run = run_cycles, glue.read = read, glue.write = write;
    host_core = &model;
}
