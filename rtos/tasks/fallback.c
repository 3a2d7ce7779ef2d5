/* Works through the slices of a unit that is down: with the C kernel, or else with an error. */
#include "tasks.h"

#define RETRY_MS 1000u

/* A unit that is down and has a slice, which is begun here if need be. NULL if there is none. */
static qi_unit *find_work(void) {
    for (qi_unit *unit = qi.units; unit < qi.units + QI_UNITS; unit++) {
        if (unit->state == QI_DOWN && unit->done != unit->cut) return unit;
    }
    qi_job **place = qi_first_waiting(true), *job = *place;
    if (!job) return NULL;
    qi_begin_slice(job);
    qi_plan_ahead(place, qi_board_now());
    return job->unit;
}

static uint32_t compute(const qi_slice *slice) {
    const qi_job *job = slice->job;
    const qi_cut *cut = &slice->cut;
    if (!job->kind->compute) return QI_OUTCOME_ENGINE_DOWN;
    uint16_t header[QI_TILE_HEADER_WORDS];
    job->kind->slice_header(slice, header);
    const uint32_t fault =
        job->kind->compute(header, qi_body(job) + cut->body.at / 2, cut->body.size / 2,
                           qi_words(job->given.reply + cut->reply.at));
    qi.shared->software_slices++;
    return fault ? QI_OUTCOME_BAD_TILE : QI_OUTCOME_DONE;
}

static bool do_a_slice(void) {
    (void)tk_dis_dsp();
    qi_unit *unit = find_work();
    (void)tk_ena_dsp();
    if (!unit) return false;
    const uint32_t outcome = compute(qi_slice_at(unit, unit->done));
    (void)tk_dis_dsp();
    qi_end_slice(unit, outcome);
    (void)tk_ena_dsp();
    return true;
}

/* Done here, between slices, so that a unit and the C kernel never both have one. */
static void try_again(qi_unit *unit) {
    if (qi_board_now() - unit->reset_at < (uint64_t)RETRY_MS * qi.config.ticks_per_ms) return;
    (void)tk_dis_dsp();
    qi_revive(unit, true);
    qi_wake(QI_DISPATCHER);
    (void)tk_ena_dsp();
}

void qi_fallback(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (;;) {
        for (qi_unit *unit = qi.units; unit < qi.units + QI_UNITS; unit++) {
            if (unit->state == QI_DOWN) try_again(unit);
        }
        if (!do_a_slice()) qi_sleep();
    }
}
