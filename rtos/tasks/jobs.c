/* Cutting jobs into slices, and noticing when a job's last slice is done. */
#include "tasks.h"

/* Moves the job's cut on to its next rows. False if they are not what its size and header say. */
bool qi_find_cut(qi_job *job) {
    const volatile uint16_t *rows = qi_words(job->given.request + QI_HEADER_BYTES);
    const uint32_t end = job->given.request_bytes - QI_HEADER_BYTES;
    const uint32_t stepping = QI_HEADER_FIELD(job->header, STEPS) + 1;
    const uint32_t least_cycles = stepping > QI_ROW_INTERVAL ? stepping : QI_ROW_INTERVAL;
    qi_cut cut = {.at = job->cut.at + job->cut.bytes};
    uint32_t at = cut.at;

    while (cut.rows < job->rows_left && at < end) {
        const uint32_t length = rows[at / 2];
        if (length == 0 || length > QI_LONGEST_ROW) return false;
        const uint32_t beats = (length + QI_LANES - 1) / QI_LANES + 1;
        const uint32_t cycles = beats > least_cycles ? beats : least_cycles;
        if (cut.rows && cut.cycles + cycles > qi.config.slice_cycles) break;
        at += beats * QI_BEAT_BYTES;
        cut.rows++;
        cut.cycles += cycles;
        if (beats > cut.longest) cut.longest = beats;
    }
    cut.bytes = at - cut.at;
    job->cut = cut;
    return cut.rows == job->rows_left ? at == end : at < end;
}

void qi_finish(qi_job *job, uint32_t outcome) {
    job->outcome = outcome;
    job->next = NULL;
    *qi.finished_end = job;
    qi.finished_end = &job->next;
    qi_wake(QI_MONITOR);
}

/* A job is answered only when the DMA is done with its memory, even if it has proved bad. */
static void release(qi_job *job) {
    if (--job->holds == 0) qi_finish(job, job->outcome);
}

/* Queues the first waiting job's next slice. qi_plan_ahead must follow, before any sleep. */
bool qi_begin_slice(void) {
    qi_job *job = qi.waiting;
    if (!job || qi.cut - qi.done == QI_DEPTH) return false;
    *qi_slice_at(qi.cut++) = (qi_slice){.job = job, .cut = job->cut};
    job->holds++;
    return true;
}

/* Apart from qi_begin_slice, so that the DMA need not wait while rows are counted. */
void qi_plan_ahead(void) {
    qi_job *job = qi.waiting;
    if (!job->started_at) job->started_at = qi_board_now();
    job->rows_left -= job->cut.rows;
    job->cycles_left -= job->cut.cycles < job->cycles_left ? job->cut.cycles : job->cycles_left;
    if (job->rows_left) {
        if (qi_find_cut(job)) return;
        job->outcome = QI_OUTCOME_BAD_TILE;
    }
    qi.waiting = job->next;
    release(job);
}

void qi_end_slice(void) { release(qi_slice_at(qi.done++)->job); }

/* The job's header, with the slice's count of rows. */
void qi_slice_header(const qi_slice *slice, uint16_t header[QI_TILE_HEADER_WORDS]) {
    _Static_assert(QI_HEADER_ROWS_AT % 16 == 0 && QI_HEADER_ROWS_BITS > 16, "the field's words");
    const uint32_t high_mask = (1u << (QI_HEADER_ROWS_BITS - 16)) - 1;
    uint16_t *rows = &header[QI_HEADER_ROWS_AT / 16];
    __builtin_memcpy(header, slice->job->header, QI_HEADER_BYTES);
    rows[0] = (uint16_t)slice->cut.rows;
    rows[1] = (uint16_t)((rows[1] & ~high_mask) | slice->cut.rows >> 16);
}
