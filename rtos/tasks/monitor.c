/* Answers finished jobs, keeps each class's record, and revives the core. */
#include "tasks.h"

/* Resets in a row, with no sound reply between, after which the C kernel takes over. */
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

    for (qi_job *next; job; job = next) {
        const uint64_t now = qi_board_now();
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

static bool is_overdue(uint64_t now) {
    (void)tk_dis_dsp();
    const bool overdue = qi.core == QI_UP && qi.receiving && now > qi.overdue_at;
    (void)tk_ena_dsp();
    return overdue;
}

static void watch_core(void) {
    const uint64_t now = qi_board_now();
    /* It may be only the interrupt that is missing. The dispatcher looks before this returns. */
    if (is_overdue(now)) qi_wake(QI_DISPATCHER);
    if (!is_overdue(now) && qi.core != QI_FAULTED) return;

    (void)tk_dis_dsp();
    const bool is_up = qi_reset_hardware() && ++qi.failures < MOST_FAILURES;
    qi.core = is_up ? QI_UP : QI_DOWN;
    qi.down_at = now;
    qi.shared->resets++;
    qi.shared->core_down = !is_up;
    qi_wake(is_up ? QI_DISPATCHER : QI_FALLBACK);
    (void)tk_ena_dsp();
}

void qi_monitor(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (;;) {
        answer_finished();
        watch_core();
        qi_sleep();
    }
}
