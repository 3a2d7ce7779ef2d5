/* Takes descriptors from the ring, checks them, and admits or refuses each tile. */
#include "tasks.h"

/* About how many times longer the C kernel takes than the core. */
#define SOFTWARE_SLOWDOWN 64

static bool is_in_arena(uint32_t offset, uint32_t bytes) {
    const uint32_t size = qi_arena_end();
    return offset % QI_RING_ALIGNMENT == 0 && offset >= QI_RING_ARENA_START && offset <= size &&
           bytes <= size - offset;
}

static bool is_sound(const qi_descriptor *given, uint32_t ticket) {
    uint32_t words[sizeof *given / sizeof(uint32_t)], sum = ticket;
    __builtin_memcpy(words, given, sizeof words);
    for (unsigned i = 0; i < sizeof words / sizeof *words; i++) sum += words[i];
    const uint32_t bytes = given->request_bytes;
    return sum == QI_RING_MAGIC && given->tile_class < QI_RING_CLASSES &&
           bytes > QI_HEADER_BYTES && bytes % QI_BEAT_BYTES == 0 &&
           is_in_arena(given->request, bytes);
}

static bool has_room_for_reply(const qi_job *job) {
    const qi_descriptor *given = &job->given;
    const uint32_t bytes = job->reply_bytes;
    return is_in_arena(given->reply, bytes) &&
           (given->request + given->request_bytes <= given->reply ||
            given->reply + bytes <= given->request);
}

/* Only the first slice is read, so a long job does not hold up the next descriptor. */
static uint32_t examine(qi_job *job) {
    if (!is_sound(&job->given, job->ticket)) return QI_OUTCOME_BAD_DESCRIPTOR;
    __builtin_memcpy(job->header, qi_words(job->given.request), QI_HEADER_BYTES);
    job->kind = qi_kind_of(job->header);
    if (!job->kind || !job->kind->accepts(job->header)) return QI_OUTCOME_BAD_TILE;
    job->unit = &qi.units[job->kind->unit];
    job->reply_bytes = job->kind->reply_bytes(job);
    if (!has_room_for_reply(job)) return QI_OUTCOME_BAD_DESCRIPTOR;
    job->cycles_left = job->given.cycles;
    if (qi.config.policy == QI_POLICY_PRIORITY) job->rank = job->given.tile_class;
    if (qi.config.policy == QI_POLICY_EDF) job->rank = job->given.deadline;
    return qi_find_cut(job) ? QI_OUTCOME_DONE : QI_OUTCOME_BAD_TILE;
}

static bool is_working(void) {
    return qi.units[QI_CORE].done != qi.units[QI_CORE].cut ||
           qi.units[QI_ENGINE].done != qi.units[QI_ENGINE].cut;
}

/* Queues the job, unless the work that goes before it would make it late. */
static bool admit(qi_job *job, uint64_t free_at) {
    const bool goes_last = job->rank >= qi.last_rank;
    uint64_t cycles = job->cycles_left + (goes_last ? qi.waiting_cycles : 0);
    qi_job **place = goes_last ? qi.waiting_end : &qi.waiting;
    for (; *place && (*place)->rank <= job->rank; place = &(*place)->next) {
        cycles += (*place)->cycles_left;
    }
    if (job->unit->state == QI_DOWN && job->kind->compute) cycles *= SOFTWARE_SLOWDOWN;
    if (free_at + qi_ticks(cycles) > job->given.deadline) return false;
    if (!(job->next = *place)) {
        qi.waiting_end = &job->next;
        qi.last_rank = job->rank;
    }
    *place = job;
    qi.waiting_cycles += job->cycles_left;
    job->holds = 1;
    return true;
}

static void admit_all(qi_job *job) {
    bool needs[QI_TASKS] = {false};
    (void)tk_dis_dsp();
    const uint64_t now = qi_board_now();
    const uint64_t free_at = is_working() && qi.busy_until > now ? qi.busy_until : now;
    for (qi_job *next; job; job = next) {
        next = job->next;
        if (job->outcome != QI_OUTCOME_DONE) {
            qi_finish(job, job->outcome);
        } else if (!admit(job, free_at)) {
            qi_finish(job, QI_OUTCOME_OVERLOAD);
        } else if (job->unit->state == QI_DOWN) {
            needs[QI_FALLBACK] = true;
        } else if (!job->unit->sending) {
            needs[QI_DISPATCHER] = true;
        }
    }
    if (needs[QI_DISPATCHER]) qi_wake(QI_DISPATCHER);
    if (needs[QI_FALLBACK]) qi_wake(QI_FALLBACK);
    (void)tk_ena_dsp();
}

/* NULL only if the host has broken the ring's limit; the descriptor then waits its turn. */
static qi_job *spare_job(void) {
    /* Taking all of them at once saves a lock for each. */
    static qi_job *own;
    if (!own) {
        (void)tk_dis_dsp();
        own = qi.spare;
        qi.spare = NULL;
        (void)tk_ena_dsp();
    }
    qi_job *job = own;
    if (job) own = job->next;
    return job;
}

/* The examined job of the next descriptor, or NULL. */
static qi_job *take_next(void) {
    static uint32_t ticket;
    /* The second test keeps room for the answer, whatever the host does. */
    if (ticket == qi.shared->submitted || ticket - qi.shared->reaped >= QI_RING_SLOTS) return NULL;
    qi_job *job = spare_job();
    if (!job) return NULL;
    qi_board_barrier();
    /* Copied once, so that what is checked is what is used. */
    *job = (qi_job){.ticket = ticket, .given = qi.shared->descriptors[ticket % QI_RING_SLOTS]};
    job->outcome = examine(job);
    ticket++;
    return job;
}

void qi_intake(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (;;) {
        qi_job *batch = NULL, **end = &batch;
        for (uint64_t cycles = 0; cycles < QI_BATCH_CYCLES && (*end = take_next());) {
            cycles += (*end)->cut.cycles;
            end = &(*end)->next;
        }
        if (batch) {
            admit_all(batch);
        } else {
            qi_sleep();
        }
    }
}

void qi_doorbell_interrupt(UINT number) {
    qi_wake(QI_INTAKE);
    qi_board_end_interrupt(number);
}
