/* A stand-in for the kernel: tasks are coroutines, and time passes only as it is charged.
 *
 * The real kernel's rules: the highest priority runs; equals take no turns, and a pre-empted task
 * keeps its place; wake-ups queue; a timeout ends on a tick, at least one whole period late.
 * The firmware is compiled to call a hook in every basic block. That charges its time, and lets an
 * interrupt come between any two blocks.
 */
#define _XOPEN_SOURCE 700
#include <stdlib.h>
#include <ucontext.h>

#include "host.h"

#define TICK (10 * MILLISECOND)
#define LOWEST_PRIORITY 32
#define MOST_TASKS 32
#define LEAST_STACK_BYTES 128
#define INTERRUPTS 96
#define STACK_BYTES (1 << 18) /* the PC's frames, and the sanitisers', outgrow the firmware's own */

typedef struct {
    enum { ABSENT, DORMANT, READY, ASLEEP } state;
    T_CTSK made;
    INT start_code, wakeups;
    ER result;
    uint64_t turn, wake_at;
    ucontext_t context;
} task;

API host_state host;
static task tasks[MOST_TASKS], *running, *last_run;
static task *tasks_end = tasks; /* past the last one ever made, to keep the searches short */
static _Alignas(16) char stacks[MOST_TASKS][STACK_BYTES];
static ucontext_t scheduler;
static FP handlers[INTERRUPTS];
static uint64_t turns, last_tick, look_at;
static bool dispatch_disabled;

static void charge(uint64_t time) {
    host.now += time;
    host.processor_busy += time;
}

static void yield(void) {
    if (running) swapcontext(&running->context, &scheduler);
}

void kernel_spend(uint64_t time) {
    charge(time);
    if (host.now >= look_at) yield();
}

void kernel_look_again(uint64_t at) { look_at = earlier(look_at, at); }

void __sanitizer_cov_trace_pc(void) { kernel_spend(host.block); }

static task *most_urgent(void) {
    task *best = NULL;
    for (task *t = tasks; t < tasks_end; t++) {
        if (t->state != READY) continue;
        if (!best || t->made.itskpri < best->made.itskpri ||
            (t->made.itskpri == best->made.itskpri && t->turn < best->turn)) {
            best = t;
        }
    }
    return best;
}

static void make_ready(task *t, ER result) {
    t->state = READY;
    t->result = result;
    t->turn = turns++;
}

/* Every call ends here, where a more urgent task takes over. */
static ER leave(ER result) {
    kernel_spend(host.call);
    if (!dispatch_disabled && most_urgent() != running) yield();
    return result;
}

static ER check(ID id) {
    if (id == TSK_SELF && running) return E_OBJ;
    return id < 1 || id > MOST_TASKS ? E_ID : tasks[id - 1].state == ABSENT ? E_NOEXS : E_OK;
}

static void enter_task(void) {
    running->made.task(running->start_code, (void *)NULL);
    abort(); /* the real kernel crashes too if a task returns */
}

ID tk_cre_tsk(const T_CTSK *wanted) {
    if (wanted->tskatr & ~(ATR)(TA_HLNG | TA_RNG3 | TA_USERBUF)) return leave(E_RSATR);
    if (wanted->stksz < (wanted->tskatr & TA_USERBUF ? LEAST_STACK_BYTES : 0)) return leave(E_PAR);
    if (wanted->itskpri < 1 || wanted->itskpri > LOWEST_PRIORITY) return leave(E_PAR);
    for (ID id = 1; id <= MOST_TASKS; id++) {
        if (tasks[id - 1].state != ABSENT) continue;
        tasks[id - 1] = (task){.state = DORMANT, .made = *wanted};
        if (tasks_end < tasks + id) tasks_end = tasks + id;
        return leave(id);
    }
    return leave(E_LIMIT);
}

ER tk_del_tsk(ID id) {
    if (check(id)) return leave(check(id));
    if (tasks[id - 1].state != DORMANT) return leave(E_OBJ);
    tasks[id - 1].state = ABSENT;
    return leave(E_OK);
}

ER tk_sta_tsk(ID id, INT start_code) {
    if (check(id)) return leave(check(id));
    task *t = &tasks[id - 1];
    if (t->state != DORMANT) return leave(E_OBJ);
    t->start_code = start_code;
    getcontext(&t->context);
    t->context.uc_stack = (stack_t){.ss_sp = stacks[id - 1], .ss_size = STACK_BYTES};
    makecontext(&t->context, enter_task, 0);
    make_ready(t, E_OK);
    return leave(E_OK);
}

ER tk_slp_tsk(TMO milliseconds) {
    if (milliseconds < TMO_FEVR) return leave(E_PAR);
    if (!running || dispatch_disabled) return leave(E_CTX);
    task *self = running;
    if (self->wakeups) {
        self->wakeups--;
        return leave(E_OK);
    }
    if (milliseconds == TMO_POL) return leave(E_TMOUT);
    self->state = ASLEEP;
    self->turn = turns++;
    const uint64_t timeout = (uint32_t)milliseconds;
    self->wake_at = milliseconds == TMO_FEVR ? NEVER : last_tick + TICK + timeout * MILLISECOND;
    charge(host.call);
    yield();
    return self->result;
}

ER tk_wup_tsk(ID id) {
    if (check(id)) return leave(check(id));
    task *t = &tasks[id - 1];
    if (t == running || t->state == DORMANT) return leave(E_OBJ);
    if (t->state == ASLEEP) {
        make_ready(t, E_OK);
    } else {
        t->wakeups++;
    }
    return leave(E_OK);
}

static ER set_dispatch(bool disabled) {
    if (!running) return leave(E_CTX);
    dispatch_disabled = disabled;
    return leave(E_OK);
}

ER tk_dis_dsp(void) { return set_dispatch(true); }
ER tk_ena_dsp(void) { return set_dispatch(false); }

ER tk_def_int(UINT number, const T_DINT *wanted) {
    if (number >= INTERRUPTS) return leave(E_PAR);
    handlers[number] = wanted ? wanted->inthdr : NULL;
    return leave(E_OK);
}

void kernel_boot(void (*first_task)(void)) {
    tk_sta_tsk(tk_cre_tsk(&(T_CTSK){.task = first_task, .itskpri = 1}), 0);
}

static void tick(void) {
    last_tick += TICK;
    charge(host.tick);
    for (;;) {
        task *due = NULL;
        for (task *t = tasks; t < tasks_end; t++) {
            if (t->state != ASLEEP || t->wake_at > last_tick) continue;
            if (!due || t->wake_at < due->wake_at ||
                (t->wake_at == due->wake_at && t->turn < due->turn)) {
                due = t;
            }
        }
        if (!due) return;
        make_ready(due, E_TMOUT);
    }
}

void kernel_run(uint64_t until, const volatile uint32_t *stop_on_change) {
    const uint32_t before = *stop_on_change;
    while (host.now < until && *stop_on_change == before) {
        while (hardware_run(host.now) < host.now) continue;
        const int number = hardware_take_interrupt();
        task *next = dispatch_disabled ? last_run : most_urgent();
        const uint64_t horizon = earlier(until, last_tick + TICK);
        if (number >= 0) {
            charge(host.interrupt);
            handlers[number]((UINT)number);
        } else if (host.now >= last_tick + TICK) {
            tick();
        } else if (!next) {
            last_run = NULL;
            host.now = later(host.now, hardware_run(horizon));
        } else {
            if (next != last_run) charge(host.task_switch);
            look_at = earlier(horizon, hardware_next_event());
            running = last_run = next;
            swapcontext(&scheduler, &next->context);
            running = NULL;
        }
    }
}
