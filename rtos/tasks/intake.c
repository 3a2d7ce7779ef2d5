/* Takes descriptors from the ring, checks them, and admits or refuses each tile. */
#include "tasks.h"

/* About how many times longer the C kernel takes than the core. */
#define SOFTWARE_SLOWDOWN 64

static bool is_in_arena(uint32_t offset, uint32_t bytes) {
    const uint32_t size = qi.config.region_bytes;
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
    const uint32_t bytes = job->kind->reply_bytes(job->header, qi_body_bytes(job));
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
    if (!has_room_for_reply(job)) return QI_OUTCOME_BAD_DESCRIPTOR;
    job->cycles_left = job->given.cycles;
    if (qi.config.policy == QI_POLICY_PRIORITY) job->rank = job->given.tile_class;
    if (qi.config.policy == QI_POLICY_EDF) job->rank = job->given.deadline;
    return qi_find_cut(job) ? QI_OUTCOME_DONE : QI_OUTCOME_BAD_TILE;
}

/* Queues the job, unless the work that goes before it would make it late. */
static bool admit(qi_job *job) {
    uint64_t cycles = job->cycles_left;
    qi_job **place = &qi.waiting;
    for (; *place && (*place)->rank <= job->rank; place = &(*place)->next) {
        cycles += (*place)->cycles_left;
    }
    if (qi.core == QI_DOWN) cycles *= SOFTWARE_SLOWDOWN;
    const uint64_t now = qi_board_now();
    const uint64_t free_at = qi.done != qi.cut && qi.busy_until > now ? qi.busy_until : now;
    if (free_at + qi_ticks(cycles) > job->given.deadline) return false;
    job->next = *place;
    *place = job;
    job->holds = 1;
    return true;
}

/* NULL only if the host has broken the ring's limit; the descriptor then waits its turn. */
static qi_job *spare_job(void) {
    (void)tk_dis_dsp();
    qi_job *job = qi.spare;
    if (job) qi.spare = job->next;
    (void)tk_ena_dsp();
    return job;
}

static void take(qi_job *job, uint32_t ticket) {
    qi_board_barrier();
    /* Copied once, so that what is checked is what is used. */
    *job = (qi_job){.ticket = ticket, .given = qi.shared->descriptors[ticket % QI_RING_SLOTS]};
    const uint32_t outcome = examine(job);
    (void)tk_dis_dsp();
    if (outcome != QI_OUTCOME_DONE) {
        qi_finish(job, outcome);
    } else if (!admit(job)) {
        qi_finish(job, QI_OUTCOME_OVERLOAD);
    } else if (!qi.sending) {
        qi_wake(qi.core == QI_DOWN ? QI_FALLBACK : QI_DISPATCHER);
    }
    (void)tk_ena_dsp();
}

void qi_intake(INT start_code, void *information) {
    (void)start_code, (void)information;
    for (uint32_t ticket = 0;;) {
        qi_job *job;
        /* The second test keeps room for the answer, whatever the host does. */
        if (ticket != qi.shared->submitted && ticket - qi.shared->reaped < QI_RING_SLOTS &&
            (job = spare_job())) {
            take(job, ticket++);
        } else {
            qi_sleep();
        }
    }
}

void qi_doorbell_interrupt(UINT number) {
    qi_wake(QI_INTAKE);
    qi_board_end_interrupt(number);
}
