/* Cutting jobs into slices, and noticing when a job's last slice is done. */
#include "tasks.h"

/* Moves the job's cut on to its next part. False if that is not what its size and header say. */
bool qi_find_cut(qi_job *job) {
    job->cut = (qi_cut){
        .body.at = qi_end(job->cut.body),
        .reply.at = qi_end(job->cut.reply),
        .items.at = qi_end(job->cut.items),
    };
    return job->kind->size_cut(job, &job->cut);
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

/* Apart from qi_begin_slice, so that the DMA need not wait while the next cut is found. */
void qi_plan_ahead(void) {
    qi_job *job = qi.waiting;
    if (!job->started_at) job->started_at = qi_board_now();
    job->cycles_left -= job->cut.cycles < job->cycles_left ? job->cut.cycles : job->cycles_left;
    if (qi_end(job->cut.body) < qi_body_bytes(job)) {
        if (qi_find_cut(job)) return;
        job->outcome = QI_OUTCOME_BAD_TILE;
    }
    qi.waiting = job->next;
    release(job);
}

void qi_end_slice(void) { release(qi_slice_at(qi.done++)->job); }
