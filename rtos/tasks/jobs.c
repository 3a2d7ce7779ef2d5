/* Cutting jobs into slices, and noticing when a job's last slice is done. */
#include "tasks.h"

/* Moves the job's cut on to its next part. False if that is not what its size and header say. */
bool qi_find_cut(qi_job *job) {
    job->cut = (qi_cut){
        .body.at = qi_end(job->cut.body),
        .reply.at = qi_end(job->cut.reply),
        .items.at = qi_end(job->cut.items),
    };
    return job->kind->size_cut(job, &job->cut) && qi_end(job->cut.reply) <= job->reply_bytes;
}

void qi_finish(qi_job *job, uint32_t outcome) {
    const bool is_first = !qi.finished;
    job->outcome = outcome;
    job->next = NULL;
    *qi.finished_end = job;
    qi.finished_end = &job->next;
    if (is_first) qi_wake(QI_MONITOR);
}

/* A job is answered only when the DMA is done with its memory, even if it has proved bad. */
static void release(qi_job *job) {
    if (--job->holds == 0) qi_finish(job, job->outcome);
}

static void stop_waiting(qi_job **place) {
    qi_job *job = *place;
    if (!(*place = job->next)) qi.waiting_end = place;
    if (!qi.waiting) qi.last_rank = 0;
    qi.waiting_cycles -= job->cycles_left;
    release(job);
}

/* The fallback takes the jobs of units that are down, and the dispatcher the others. If there is
 * no such job, the place holds NULL. */
qi_job **qi_first_waiting(bool for_a_unit_that_is_down) {
    qi_job **place = &qi.waiting;
    while (*place && ((*place)->unit->state == QI_DOWN) != for_a_unit_that_is_down) {
        place = &(*place)->next;
    }
    return place;
}

/* Gives the job's next slice to its unit. qi_plan_ahead must follow, before any sleep. */
void qi_begin_slice(qi_job *job) {
    *qi_slice_at(job->unit, job->unit->cut++) = (qi_slice){.job = job, .cut = job->cut};
    job->holds++;
}

/* Apart from qi_begin_slice, so that the DMA need not wait while the next cut is found. */
void qi_plan_ahead(qi_job **place, uint64_t now) {
    qi_job *job = *place;
    const uint32_t used = job->cut.cycles < job->cycles_left ? job->cut.cycles : job->cycles_left;
    if (!job->started_at) job->started_at = now;
    job->cycles_left -= used;
    qi.waiting_cycles -= used;
    if (!qi_is_at_last_cut(job)) {
        if (qi_find_cut(job)) return;
        job->outcome = QI_OUTCOME_BAD_TILE;
    }
    stop_waiting(place);
}

/* Ends the unit's oldest slice. If it failed, so has its job, and the rest of that is dropped. */
void qi_end_slice(qi_unit *unit, uint32_t outcome) {
    qi_job *job = qi_slice_at(unit, unit->done)->job;
    if (unit->done++ == unit->sent) unit->sent++;
    if (outcome != QI_OUTCOME_DONE) {
        job->outcome = outcome;
        qi_job **place = &qi.waiting;
        while (*place && *place != job) place = &(*place)->next;
        if (*place) stop_waiting(place);
    }
    release(job);
}
