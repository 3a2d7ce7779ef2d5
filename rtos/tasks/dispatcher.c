/* Keeps a unit fed, and collects its replies.
 *
 * The core and the engine take turns. They share the memory's bandwidth, so the worst case of
 * each holds only while the other is idle.
 */
#include "tasks.h"

/* The latency formulas assume streams that never pause, and the DMA shares the memory. */
#define PATIENCE 4
/* A batch goes in before the replies to the last are collected, so the ring must hold two. */
#define MOST_IN_BATCH (QI_RING_DEPTH / 3)

static bool is_working(const qi_unit *unit) { return unit->done != unit->sent; }

static void start_watch(qi_unit *unit, uint64_t now) {
    const qi_slice *oldest = qi_slice_at(unit, unit->done);
    const uint64_t cycles = oldest->job->kind->most_cycles(oldest);
    unit->overdue_at = now + qi.config.ticks_per_ms + qi_ticks(PATIENCE * cycles);
}

static void give_up(qi_unit *unit, enum qi_progress why) {
    unit->state = why == QI_BAD_TILE ? QI_REFUSED : QI_FAULTED;
    qi_wake(QI_MONITOR);
}

/* Goes by the descriptors and not by what woke it, so a lost or a spurious wake-up is harmless. */
static void collect(qi_unit *unit) {
    const uint32_t before = unit->done;
    enum qi_progress reply = QI_ENDED;
    while (is_working(unit) && (reply = qi_dma_reply(unit)) == QI_ENDED) {
        unit->failures = 0;
        qi_end_slice(unit, QI_OUTCOME_DONE);
    }
    if (reply == QI_ENDED) {
        unit->sending = false;
    } else if (reply != QI_RUNNING || qi_dma_has_stopped(unit)) {
        give_up(unit, reply);
    } else if (unit->done != before) {
        start_watch(unit, qi_board_now());
    }
}

static bool may_send(const qi_unit *unit) {
    const qi_unit *other = &qi.units[unit == qi.units];
    const bool is_free = unit->design->overlaps ? !unit->sending : !is_working(unit);
    return unit->state == QI_UP && is_free && !is_working(other);
}

/* How many jobs, from this one on, give a slice to the next batch. */
static uint32_t batch_from(const qi_job *job) {
    const qi_unit *unit = job->unit;
    const uint32_t room = QI_RING_DEPTH - 1 - (unit->cut - unit->done);
    const uint32_t wanted = unit->design->overlaps ? MOST_IN_BATCH : 1;
    const uint32_t most = room < wanted ? room : wanted, slice = qi.config.slice_cycles;
    const uint32_t most_cycles = slice < QI_BATCH_CYCLES ? slice : QI_BATCH_CYCLES;
    uint32_t count = most ? 1 : 0, cycles = job->cut.cycles;
    while (count < most && qi_is_at_last_cut(job) && (job = job->next) && job->unit == unit) {
        cycles += job->cut.cycles;
        if (cycles > most_cycles) break;
        count++;
    }
    return count;
}

/* Sends new slices from the jobs at `place` or, if that is NULL, those that a reset left. */
static void send(qi_unit *unit, uint32_t batch, qi_job **place) {
    const bool was_idle = !is_working(unit);
    uint64_t now = 0, cycles = 0;
    qi_dma_expect(unit, batch);
    for (uint32_t count = 1; count <= batch; count++) {
        if (place) qi_begin_slice(*place);
        qi_dma_queue(unit);
        /* The DMA starts on the first few while the rest are queued. */
        if (count == batch || (count & (count - 1)) == 0) qi_dma_launch(unit);
        if (count == 1) now = qi_board_now();
        if (place) qi_plan_ahead(place, now);
        cycles += qi_slice_at(unit, unit->sent - 1)->cut.cycles;
    }
    unit->sending = true;
    qi.busy_until = now + qi_ticks(cycles + qi_slice_at(unit, unit->sent - 1)->cut.drain_cycles);
    if (was_idle) start_watch(unit, now);
}

static void send_next(void) {
    for (qi_unit *unit = qi.units; unit < qi.units + QI_UNITS; unit++) {
        if (unit->sent == unit->cut || unit->state == QI_DOWN) continue;
        if (may_send(unit)) send(unit, unit->cut - unit->sent, NULL);
        return;
    }
    qi_job **place = qi_first_waiting(false);
    if (!*place || !may_send((*place)->unit)) return;
    const uint32_t batch = batch_from(*place);
    if (batch) send((*place)->unit, batch, place);
}

static void advance(void) {
    for (qi_unit *unit = qi.units; unit < qi.units + QI_UNITS; unit++) {
        if (unit->state != QI_UP || !is_working(unit)) continue;
        /* The unit's input is idle from now on, so sending is more urgent than collecting. */
        if (unit->sending && qi_dma_has_sent(unit, unit->sent - 1)) {
            unit->sending = false;
            send_next();
        }
        collect(unit);
    }
    send_next();
    for (qi_unit *unit = qi.units; unit < qi.units + QI_UNITS; unit++) {
        /* While a batch goes in, its replies wait for the interrupt at its end. */
        const bool is_in_batch = unit->sending && unit->batch > 1;
        if (unit->state == QI_UP) qi_dma_hear_replies(unit, !is_in_batch);
    }
}

void qi_dispatcher(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (;;) {
        advance();
        qi_sleep();
    }
}
