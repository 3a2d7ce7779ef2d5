/* While the core is down, the C kernel works through the same slices. */
#include "tasks.h"

#define RETRY_CORE_MS 1000u

static bool compute_a_slice(void) {
    (void)tk_dis_dsp();
    if (qi.done == qi.cut && qi_begin_slice()) qi_plan_ahead();
    const qi_slice *slice = qi.done == qi.cut ? NULL : qi_slice_at(qi.done);
    (void)tk_ena_dsp();
    if (!slice) return false;

    const qi_job *job = slice->job;
    const qi_cut *cut = &slice->cut;
    uint16_t header[QI_TILE_HEADER_WORDS];
    job->kind->slice_header(slice, header);
    const uint32_t fault =
        job->kind->compute(header, qi_body(job) + cut->body.at / 2, cut->body.size / 2,
                           qi_words(job->given.reply + cut->reply.at));

    (void)tk_dis_dsp();
    if (fault) slice->job->outcome = QI_OUTCOME_BAD_TILE;
    qi.shared->software_slices++;
    qi_end_slice();
    (void)tk_ena_dsp();
    return true;
}

/* Done here, between slices, so that the core and the C kernel never both have one. */
static void try_core_again(void) {
    const uint64_t now = qi_board_now();
    if (now - qi.down_at < (uint64_t)RETRY_CORE_MS * qi.config.ticks_per_ms) return;
    (void)tk_dis_dsp();
    qi.down_at = now;
    if (qi_reset_hardware()) {
        qi.core = QI_UP;
        qi.shared->core_down = 0;
        qi_wake(QI_DISPATCHER);
    }
    (void)tk_ena_dsp();
}

void qi_fallback(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (;;) {
        if (qi.core == QI_DOWN) try_core_again();
        if (qi.core != QI_DOWN || !compute_a_slice()) qi_sleep();
    }
}
