/* Keeps both of the DMA's channels busy: the next slice goes in while the last comes out. */
#include "tasks.h"

/* The latency formula assumes streams that never pause, and the DMA shares the memory. */
#define PATIENCE 4

static void receive_next(void) {
    if (qi.receiving || qi.done == qi.sent) return;
    const qi_slice *slice = qi_slice_at(qi.done);
    qi_receive(slice);
    const uint64_t cycles = slice->job->kind->most_cycles(slice);
    qi.overdue_at = qi_board_now() + qi.config.ticks_per_ms + qi_ticks(PATIENCE * cycles);
}

static void send_next(void) {
    const bool is_new = qi.sent == qi.cut;
    if (qi.sending || (is_new && !qi_begin_slice())) return;
    const qi_slice *slice = qi_slice_at(qi.sent++);
    qi_send(slice);
    receive_next();
    qi.busy_until = qi_board_now() + qi_ticks(slice->cut.cycles + slice->cut.drain_cycles);
    if (is_new) qi_plan_ahead();
}

/* Goes by the DMA's status and not by what woke it, so a lost or a spurious wake-up is harmless. */
static bool advance(void) {
    const enum qi_progress reply =
        qi.receiving ? qi_receive_progress(qi_slice_at(qi.done)) : QI_RUNNING;
    if (reply == QI_FAILED || (qi.sending && qi_send_progress() == QI_FAILED)) return false;
    if (reply == QI_ENDED) {
        if (qi.sending && qi.sent - qi.done == 1) return false; /* a reply before its request */
        qi.failures = 0;
        qi_end_slice();
    }
    receive_next();
    send_next();
    return true;
}

void qi_dispatcher(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (;;) {
        if (qi.core == QI_UP && !advance()) {
            qi.core = QI_FAULTED;
            qi_wake(QI_MONITOR);
        }
        qi_sleep();
    }
}
