/* What the tasks share.
 *
 * A job is one submitted tile. It waits in `qi.waiting`, is cut into slices that pass through
 * `qi.slices` in order, and then waits in `qi.finished` for the monitor to answer it.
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

/* Whole rows of a job. */
typedef struct {
    uint32_t at, bytes; /* in the reply, and in the request after its header */
    uint32_t rows;
    uint32_t cycles;  /* for which they keep the core's input busy */
    uint32_t longest; /* in beats */
} qi_cut;

typedef struct qi_job {
    struct qi_job *next;
    qi_descriptor given;
    uint16_t header[QI_TILE_HEADER_WORDS];
    uint32_t ticket, outcome;
    uint64_t rank; /* the lowest goes first */
    uint64_t started_at;
    qi_cut cut;                      /* its next slice, found ahead of need */
    uint32_t rows_left, cycles_left; /* that slice included */
    uint32_t holds;                  /* one while it waits, and one for each unfinished slice */
} qi_job;

typedef struct {
    qi_job *job;
    qi_cut cut;
} qi_slice;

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

/* jobs.c */
bool qi_find_cut(qi_job *job);
void qi_finish(qi_job *job, uint32_t outcome);
bool qi_begin_slice(void);
void qi_plan_ahead(void);
void qi_end_slice(void);
void qi_slice_header(const qi_slice *slice, uint16_t header[QI_TILE_HEADER_WORDS]);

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
