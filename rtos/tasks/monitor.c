/* Answers finished jobs, keeps each class's record, and revives the core and the engine. */
#include "tasks.h"

/* Resets in a row, with no sound reply between, after which a unit is left to the fallback. */
#define MOST_FAILURES 3
/* Pressure is the share of a class's last 2^MEMORY tiles or so that were at risk. */
#define MEMORY 8
#define PRESSURE_PER_MILLE 4096u

/* Four buckets to an octave. */
static uint32_t bucket(uint64_t latency) {
    const uint32_t ticks = latency > UINT32_MAX ? UINT32_MAX : (uint32_t)latency;
    if (ticks < 4) return ticks;
    const uint32_t octave = 31 - (uint32_t)__builtin_clz(ticks);
    return 4 * (octave - 1) + (ticks >> (octave - 2) & 3);
}

static void track_pressure(uint32_t tile_class, bool at_risk, uint64_t now) {
    static uint32_t pressures[QI_RING_CLASSES];
    volatile qi_class_record *record = &qi.shared->classes[tile_class];
    const uint32_t allowed = qi.config.allowed_per_mille[tile_class] * PRESSURE_PER_MILLE;
    uint32_t pressure = pressures[tile_class];
    pressure -= (pressure + (1u << MEMORY) - 1) >> MEMORY;
    pressure += at_risk ? 1000 * PRESSURE_PER_MILLE >> MEMORY : 0;
    pressures[tile_class] = pressure;
    if (pressure <= allowed / 2) {
        record->warning = 0;
    } else if (pressure > allowed && !record->warning) {
        record->warned_at = now;
        record->warnings++;
        record->warning = 1;
        if (qi.config.on_warning) qi.config.on_warning(tile_class);
    }
}

static void record_job(const qi_job *job, uint64_t now) {
    const qi_descriptor *given = &job->given;
    volatile qi_class_record *record = &qi.shared->classes[given->tile_class];
    bool at_risk = true;
    if (job->outcome == QI_OUTCOME_DONE) {
        const uint64_t latency = now > given->submitted_at ? now - given->submitted_at : 0;
        record->done++;
        record->missed += now > given->deadline;
        record->histogram[bucket(latency)]++;
        /* Counting tiles that used over 80% of their time is what makes the warning early. */
        at_risk = now > given->deadline || given->deadline - now < latency >> 2;
    } else if (job->outcome == QI_OUTCOME_OVERLOAD) {
        record->refused++;
    } else {
        record->failed++;
    }
    track_pressure(given->tile_class, at_risk, now);
}

static void answer_finished(void) {
    (void)tk_dis_dsp();
    qi_job *job = qi.finished;
    qi.finished = NULL;
    qi.finished_end = &qi.finished;
    (void)tk_ena_dsp();

    if (!job) return;
    const uint64_t now = qi_board_now();
    for (qi_job *next; job; job = next) {
        /* A bad descriptor's class cannot be trusted. */
        if (job->outcome != QI_OUTCOME_BAD_DESCRIPTOR) record_job(job, now);
        const uint32_t answered = qi.shared->answered;
        qi.shared->answers[answered % QI_RING_SLOTS] = (qi_answer){
            .ticket = job->ticket,
            .outcome = job->outcome,
            .started_at = job->started_at,
            .finished_at = now,
        };
        /* No lock: the intake, which alone shares this list, cannot pre-empt the monitor. */
        next = job->next;
        job->next = qi.spare;
        qi.spare = job;
        qi_board_barrier();
        qi.shared->answered = answered + 1;
    }
}

static bool is_overdue(const qi_unit *unit, uint64_t now) {
    return unit->state == QI_UP && unit->done != unit->sent && now > unit->overdue_at;
}

static void reset(qi_unit *unit) {
    const bool has_refused = unit->state == QI_REFUSED;
    /* The DMA may still be reading a refused slice, but it is reset before the job is answered. */
    if (has_refused) qi_end_slice(unit, QI_OUTCOME_BAD_TILE);
    qi_revive(unit, has_refused || ++unit->failures < MOST_FAILURES);
    qi.shared->resets += !has_refused;
    qi_wake(QI_DISPATCHER);
    qi_wake(QI_FALLBACK);
}

static void watch_units(void) {
    const uint64_t now = qi_board_now();
    for (qi_unit *unit = qi.units; unit < qi.units + QI_UNITS; unit++) {
        /* It may be only the interrupt that is missing. The dispatcher looks before this returns.
         * A needless look does no harm, so this first test needs no lock. */
        if (is_overdue(unit, now)) {
            qi_wake(QI_DISPATCHER);
        } else if (unit->state == QI_UP || unit->state == QI_DOWN) {
            continue;
        }
        (void)tk_dis_dsp();
        if (unit->state != QI_UP || is_overdue(unit, now)) reset(unit);
        (void)tk_ena_dsp();
    }
}

void qi_monitor(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (;;) {
        answer_finished();
        watch_units();
        qi_sleep();
    }
}
