/* What the tasks share.
 *
 * A job is one submitted tile. It waits in `qi.waiting`, is cut into slices that pass through
 * `qi.slices` in order, and then waits in `qi.finished` for the monitor to answer it.
 *
 * The tasks only move packets. What a packet means is known to its `qi_kind` alone.
 *
 * The dispatcher outranks the other tasks and never sleeps in mid-change, so it needs no lock.
 * The others touch `qi` only with dispatching disabled. Interrupt handlers only wake tasks.
 */
#ifndef QIATTN_TASKS_H
#define QIATTN_TASKS_H

#include <stdbool.h>

#include "qiattn_board.h"
#include "qiattn_kernel.h"
#include "qiattn_registers.h"
#include "qiattn_rtos.h"

#define QI_BEAT_BYTES (2 * QI_LANES)
#define QI_HEADER_BYTES (2 * QI_TILE_HEADER_WORDS)
/* Slices in the core at once. With one, its pipeline would drain after each. */
#define QI_DEPTH 4
/* No task sleeps for longer, give or take a tick, so a lost interrupt costs no more. */
#define QI_POLL_MS 1

/* In the order of their priorities. */
enum { QI_DISPATCHER, QI_MONITOR, QI_INTAKE, QI_FALLBACK, QI_TASKS };

typedef struct {
    uint32_t at, size;
} qi_span;

/* A part of a job that the core can take as a tile of its own. */
typedef struct {
    qi_span body;          /* bytes of the request, counted from the end of its header */
    qi_span reply;         /* bytes of the reply */
    qi_span items;         /* whatever its kind counts, such as rows */
    uint32_t cycles;       /* for which it keeps the core's input busy */
    uint32_t drain_cycles; /* from then until the end of its reply */
} qi_cut;

typedef struct qi_kind qi_kind;

typedef struct qi_job {
    struct qi_job *next;
    const qi_kind *kind;
    qi_descriptor given;
    uint16_t header[QI_TILE_HEADER_WORDS];
    uint32_t ticket, outcome;
    uint64_t rank; /* the lowest goes first */
    uint64_t started_at;
    qi_cut cut;           /* its next slice, found ahead of need */
    uint32_t cycles_left; /* that slice included */
    uint32_t holds;       /* one while it waits, and one for each unfinished slice */
} qi_job;

typedef struct {
    qi_job *job;
    qi_cut cut;
} qi_slice;

/* A kind of tile. Every kind keeps the rules in sw/qiattn/kinds/__init__.py. */
struct qi_kind {
    /* Whether the core would take a tile with this header. The others are called only if so. */
    int (*accepts)(const uint16_t header[QI_TILE_HEADER_WORDS]);
    /* The size of the whole reply. The replies of a job's cuts must add up to no more. */
    uint32_t (*reply_bytes)(const uint16_t header[QI_TILE_HEADER_WORDS], uint32_t body_bytes);
    /* Fills in the sizes and the cycles of a cut, which comes with only its spans' starts set.
     * The cut that reaches the end of the body is the last. False if the body is not what the
     * header says. */
    bool (*size_cut)(const qi_job *job, qi_cut *cut);
    /* Writes the header that makes the slice a tile of its own. */
    void (*slice_header)(const qi_slice *slice, uint16_t header[QI_TILE_HEADER_WORDS]);
    /* A bound on the cycles that the core takes over the slice, for its timeout. */
    uint64_t (*most_cycles)(const qi_slice *slice);
    /* Answers a slice in software while the core is down. Gives 0, or a QI_FAULT_*. */
    uint32_t (*compute)(const uint16_t header[QI_TILE_HEADER_WORDS], const uint16_t *body,
                        uint32_t body_words, uint16_t *reply);
};

typedef struct {
    qi_config config;
    volatile qi_shared *shared;
    uint32_t ticks_per_cycle; /* with 16 fraction bits */
    ID tasks[QI_TASKS];

    qi_job *spare, *waiting, *finished, **finished_end;
    /* Counts of slices: done <= sent <= cut. A retry sets `sent` back to `done`. */
    qi_slice slices[QI_DEPTH];
    uint32_t done, sent, cut;
    uint64_t busy_until; /* when the last slice sent should be out */

    enum { QI_UP, QI_FAULTED, QI_DOWN } core;
    uint32_t failures;  /* since the core's last sound reply */
    uint64_t down_at;   /* when it was last given up */
    bool sending, receiving;
    uint64_t overdue_at; /* for the slice being received */
} qi_state;

extern qi_state qi;

static inline void qi_wake(int task) { (void)tk_wup_tsk(qi.tasks[task]); }
static inline void qi_sleep(void) { (void)tk_slp_tsk(QI_POLL_MS); }
static inline uint64_t qi_ticks(uint64_t cycles) { return cycles * qi.ticks_per_cycle >> 16; }
static inline uint16_t *qi_words(uint32_t offset) {
    return (uint16_t *)qi.config.region + offset / 2;
}
static inline qi_slice *qi_slice_at(uint32_t count) { return &qi.slices[count % QI_DEPTH]; }
static inline uint32_t qi_end(qi_span span) { return span.at + span.size; }
static inline uint16_t *qi_body(const qi_job *job) {
    return qi_words(job->given.request + QI_HEADER_BYTES);
}
static inline uint32_t qi_body_bytes(const qi_job *job) {
    return job->given.request_bytes - QI_HEADER_BYTES;
}

/* kinds.c. NULL for a kind that the firmware does not take. */
const qi_kind *qi_kind_of(const uint16_t header[QI_TILE_HEADER_WORDS]);

/* jobs.c */
bool qi_find_cut(qi_job *job);
void qi_finish(qi_job *job, uint32_t outcome);
bool qi_begin_slice(void);
void qi_plan_ahead(void);
void qi_end_slice(void);

/* dma.c */
enum qi_progress { QI_RUNNING, QI_ENDED, QI_FAILED };
bool qi_reset_hardware(void);
void qi_send(const qi_slice *slice);
void qi_receive(const qi_slice *slice);
enum qi_progress qi_send_progress(void);
enum qi_progress qi_receive_progress(const qi_slice *slice);
void qi_dma_interrupt(UINT number);

void qi_doorbell_interrupt(UINT number);
void qi_dispatcher(INT start_code, void *information);
void qi_monitor(INT start_code, void *information);
void qi_intake(INT start_code, void *information);
void qi_fallback(INT start_code, void *information);

#endif
