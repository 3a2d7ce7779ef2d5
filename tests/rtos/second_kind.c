/* Takes the place of rtos/tasks/kinds.c, with the kind of tests/support/second_kind.py.
 * Each item is a slice of its own. */
#include "tasks.h"

enum { CODE = 200, TAKEN_AT = 4, GIVEN_AT = 5 };

static int accepts(const uint16_t header[QI_TILE_HEADER_WORDS]) { return header[TAKEN_AT] != 0; }

static uint32_t answering(const uint16_t header[QI_TILE_HEADER_WORDS], uint32_t body_bytes) {
    return body_bytes / header[TAKEN_AT] * header[GIVEN_AT];
}

static uint32_t reply_bytes(const qi_job *job) { return answering(job->header, qi_body_bytes(job)); }

static bool size_cut(const qi_job *job, qi_cut *cut) {
    cut->body.size = (uint32_t)job->header[TAKEN_AT] * QI_BEAT_BYTES;
    cut->reply.size = answering(job->header, cut->body.size);
    return qi_end(cut->body) <= qi_body_bytes(job);
}

static void slice_header(const qi_slice *slice, uint16_t header[QI_TILE_HEADER_WORDS]) {
    __builtin_memcpy(header, slice->job->header, QI_HEADER_BYTES);
}

static uint64_t most_cycles(const qi_slice *slice) { return slice->cut.body.size; }

static uint32_t compute(const uint16_t header[QI_TILE_HEADER_WORDS], const uint16_t *body,
                        uint32_t body_words, uint16_t *reply) {
    for (uint32_t at = 0; at < answering(header, 2 * body_words) / 2; at++) reply[at] = body[0];
    return QI_FAULT_NONE;
}

const qi_kind *qi_kind_of(const uint16_t header[QI_TILE_HEADER_WORDS]) {
    static const qi_kind items = {
        QI_CORE, accepts, reply_bytes, size_cut, slice_header, most_cycles, compute,
    };
    return QI_HEADER_FIELD(header, KIND) == CODE ? &items : NULL;
}
