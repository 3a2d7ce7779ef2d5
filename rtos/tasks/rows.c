/* The kind of tile that holds rows of logits. Its items are its rows. */
#include "tasks.h"

/* A row comes out three passes after it has gone in. */
#define LATER_PASSES 3

/* The reply has no header, and each row's status replaces its length. */
static uint32_t reply_bytes(const qi_job *job) { return qi_body_bytes(job); }

static bool size_cut(const qi_job *job, qi_cut *cut) {
    const volatile uint16_t *body = qi_body(job);
    const uint32_t end = qi_body_bytes(job);
    const uint32_t rows_left = QI_HEADER_FIELD(job->header, ROWS) - cut->items.at;
    const uint32_t stepping = QI_HEADER_FIELD(job->header, STEPS) + 1;
    const uint32_t least_cycles = stepping > QI_ROW_INTERVAL ? stepping : QI_ROW_INTERVAL;
    uint32_t at = cut->body.at, longest = 0;

    while (cut->items.size < rows_left && at < end) {
        const uint32_t length = body[at / 2];
        if (length == 0 || length > QI_LONGEST_ROW) return false;
        const uint32_t beats = (length + QI_LANES - 1) / QI_LANES + 1;
        const uint32_t cycles = beats > least_cycles ? beats : least_cycles;
        if (cut->items.size && cut->cycles + cycles > qi.config.slice_cycles) break;
        at += beats * QI_BEAT_BYTES;
        cut->items.size++;
        cut->cycles += cycles;
        if (beats > longest) longest = beats;
    }
    cut->body.size = at - cut->body.at;
    cut->reply.size = cut->body.size;
    cut->drain_cycles = LATER_PASSES * longest;
    return cut->items.size == rows_left ? at == end : at < end;
}

/* The job's header, with the slice's count of rows. */
static void slice_header(const qi_slice *slice, uint16_t header[QI_TILE_HEADER_WORDS]) {
    _Static_assert(QI_HEADER_ROWS_AT % 16 == 0 && QI_HEADER_ROWS_BITS > 16, "the field's words");
    const uint32_t high_mask = (1u << (QI_HEADER_ROWS_BITS - 16)) - 1;
    const uint16_t *given = &slice->job->header[QI_HEADER_ROWS_AT / 16];
    uint16_t *rows = &header[QI_HEADER_ROWS_AT / 16];
    __builtin_memcpy(header, slice->job->header, QI_HEADER_BYTES);
    rows[0] = (uint16_t)slice->cut.items.size;
    rows[1] = (uint16_t)((given[1] & ~high_mask) | slice->cut.items.size >> 16);
}

/* The loose form of the latency formula, in which no two rows overlap. */
static uint64_t most_cycles(const qi_slice *slice) {
    const uint32_t steps = QI_HEADER_FIELD(slice->job->header, STEPS);
    const uint32_t per_row = QI_SERIAL_CYCLES_PER_ROW + steps * QI_SERIAL_CYCLES_PER_STEP;
    return (uint64_t)slice->cut.body.size / QI_BEAT_BYTES * QI_SERIAL_CYCLES_PER_BEAT +
           (uint64_t)slice->cut.items.size * per_row;
}

const qi_kind qi_rows_kind = {
    .unit = QI_CORE,
    .accepts = qi_header_is_valid,
    .reply_bytes = reply_bytes,
    .size_cut = size_cut,
    .slice_header = slice_header,
    .most_cycles = most_cycles,
    .compute = qi_kernel_tile,
};
