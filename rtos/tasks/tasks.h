/* What the tasks share.
 *
 * A job is one submitted tile, for one unit: the core or the engine. It waits in `qi.waiting`, is
 * cut into slices that pass through its unit's `slices` in order, and then waits in `qi.finished`
 * for the monitor to answer it.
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
#include "qiattn_engine.h"
#include "qiattn_kernel.h"
#include "qiattn_registers.h"
#include "qiattn_rtos.h"

#define QI_BEAT_BYTES (2 * QI_LANES)
#define QI_HEADER_BYTES (2 * QI_TILE_HEADER_WORDS)
/* No task sleeps for longer, give or take a tick, so a lost interrupt costs no more. */
#define QI_POLL_MS 1
/* An interrupt costs about as much as a small tile. So small tiles are admitted, and sent, in
 * batches of up to this many cycles. */
#define QI_BATCH_CYCLES 8192u

/* In the order of their priorities. */
enum { QI_DISPATCHER, QI_MONITOR, QI_INTAKE, QI_FALLBACK, QI_TASKS };
enum { QI_CORE, QI_ENGINE, QI_UNITS };

typedef struct {
    uint32_t at, size;
} qi_span;

/* A part of a job that its unit can take as a tile of its own. */
typedef struct {
    qi_span body;          /* bytes of the request, counted from the end of its header */
    qi_span reply;         /* bytes of the reply */
    qi_span items;         /* whatever its kind counts, such as rows */
    uint32_t cycles;       /* for which it keeps the unit's input busy */
    uint32_t drain_cycles; /* from then until the end of its reply */
} qi_cut;

typedef struct qi_kind qi_kind;
typedef struct qi_unit qi_unit;

typedef struct qi_job {
    struct qi_job *next;
    const qi_kind *kind;
    qi_unit *unit;
    qi_descriptor given;
    uint16_t header[QI_TILE_HEADER_WORDS];
    uint32_t reply_bytes, ticket, outcome;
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
    int unit; /* QI_CORE or QI_ENGINE */
    /* Whether the unit would take a tile with this header. The others are called only if so. */
    int (*accepts)(const uint16_t header[QI_TILE_HEADER_WORDS]);
    /* The size of the whole reply. */
    uint32_t (*reply_bytes)(const qi_job *job);
    /* Fills in the sizes and the cycles of a cut, whose spans start where the last cut's ended.
     * The cut that reaches the end of the body is the last. False if the body is not what the
     * header says. */
    bool (*size_cut)(const qi_job *job, qi_cut *cut);
    /* Writes the header that makes the slice a tile of its own. */
    void (*slice_header)(const qi_slice *slice, uint16_t header[QI_TILE_HEADER_WORDS]);
    /* A bound on the cycles that the unit takes over the slice, for its timeout. */
    uint64_t (*most_cycles)(const qi_slice *slice);
    /* Answers a slice in software while the unit is down. Gives 0, or a QI_FAULT_*. If this is
     * NULL, the tile gets an error instead. */
    uint32_t (*compute)(const uint16_t header[QI_TILE_HEADER_WORDS], const uint16_t *body,
                        uint32_t body_words, uint16_t *reply);
};

/* What is fixed about a unit. */
typedef struct {
    uint32_t registers, dma; /* their addresses */
    UINT send_line, receive_line;
    uint32_t beat_bytes;
    /* Whether a slice may go in while those before it come out. */
    bool overlaps;
    /* A bit for each fault that is the tile's own. After any other, the slice is sent again. */
    uint32_t refusals;
    /* Called in each reset. Says whether it is the unit that we expect. */
    bool (*prepare)(void);
} qi_design;

struct qi_unit {
    const qi_design *design;
    volatile uint32_t *down_flag; /* in the shared region */
    uint32_t rings;               /* the offset there of its DMA's descriptors */

    /* Counts of slices: done <= sent <= cut. A retry sets `sent` back to `done`. */
    qi_slice slices[QI_RING_DEPTH];
    uint32_t done, sent, cut;
    bool sending;        /* until the last slice sent has all gone in */
    uint32_t batch;      /* the DMA's count of packets sent to an interrupt */
    bool hears_replies;  /* whether the end of a reply raises an interrupt */
    uint64_t overdue_at; /* for the oldest slice sent */

    /* The monitor resets a unit that has faulted, or that has refused its oldest slice. */
    enum { QI_UP, QI_FAULTED, QI_REFUSED, QI_DOWN } state;
    uint32_t failures; /* since its last sound reply */
    uint64_t reset_at;
};

typedef struct {
    qi_config config;
    volatile qi_shared *shared;
    uint32_t ticks_per_cycle; /* with 16 fraction bits */
    ID tasks[QI_TASKS];
    qi_unit units[QI_UNITS];

    qi_job *spare, *waiting, **waiting_end, *finished, **finished_end;
    /* These let the intake put a job last in `waiting`, with no walk to get there. */
    uint64_t waiting_cycles; /* their sum */
    uint64_t last_rank;      /* none of theirs is higher */
    uint64_t busy_until;     /* when the last slice sent should be out */
} qi_state;

extern qi_state qi;

static inline void qi_wake(int task) { (void)tk_wup_tsk(qi.tasks[task]); }
static inline void qi_sleep(void) { (void)tk_slp_tsk(QI_POLL_MS); }
static inline uint64_t qi_ticks(uint64_t cycles) { return cycles * qi.ticks_per_cycle >> 16; }
static inline uint16_t *qi_words(uint32_t offset) {
    return (uint16_t *)qi.config.region + offset / 2;
}
static inline qi_slice *qi_slice_at(qi_unit *unit, uint32_t count) {
    return &unit->slices[count % QI_RING_DEPTH];
}
static inline uint32_t qi_end(qi_span span) { return span.at + span.size; }
static inline uint16_t *qi_body(const qi_job *job) {
    return qi_words(job->given.request + QI_HEADER_BYTES);
}
static inline uint32_t qi_body_bytes(const qi_job *job) {
    return job->given.request_bytes - QI_HEADER_BYTES;
}
static inline bool qi_is_at_last_cut(const qi_job *job) {
    return qi_end(job->cut.body) >= qi_body_bytes(job);
}
/* Where the arena ends, and the engine's memory begins. */
static inline uint32_t qi_arena_end(void) { return qi.config.region_bytes - qi.config.cache_bytes; }

/* kinds.c. NULL for a kind that the firmware does not take. */
const qi_kind *qi_kind_of(const uint16_t header[QI_TILE_HEADER_WORDS]);

/* jobs.c. A place is the link in `qi.waiting` that points to a job. */
bool qi_find_cut(qi_job *job);
void qi_finish(qi_job *job, uint32_t outcome);
qi_job **qi_first_waiting(bool for_a_unit_that_is_down);
void qi_begin_slice(qi_job *job);
void qi_plan_ahead(qi_job **place, uint64_t now);
void qi_end_slice(qi_unit *unit, uint32_t outcome);

/* units.c */
extern const qi_design qi_designs[QI_UNITS];
void qi_revive(qi_unit *unit, bool is_worth_trying);

/* dma.c */
enum qi_progress { QI_RUNNING, QI_ENDED, QI_FAILED, QI_BAD_TILE };
bool qi_dma_reset(const qi_unit *unit);
bool qi_dma_run(qi_unit *unit);
void qi_dma_expect(qi_unit *unit, uint32_t batch);
void qi_dma_hear_replies(qi_unit *unit, bool wanted);
void qi_dma_queue(qi_unit *unit);
void qi_dma_launch(const qi_unit *unit);
bool qi_dma_has_stopped(const qi_unit *unit);
bool qi_dma_has_sent(const qi_unit *unit, uint32_t count);
enum qi_progress qi_dma_reply(qi_unit *unit);
void qi_dma_interrupt(UINT number);

void qi_doorbell_interrupt(UINT number);
void qi_dispatcher(INT start_code, void *information);
void qi_monitor(INT start_code, void *information);
void qi_intake(INT start_code, void *information);
void qi_fallback(INT start_code, void *information);

#endif
