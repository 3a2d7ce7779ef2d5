/* Prints a trace of the kernel's rules that the tasks rely on.
 *
 * On a real kernel, leave STAND_IN undefined and supply the four machine_ functions.
 */
#include <tk/tkernel.h>

void machine_print(const char *format, ...);
void machine_raise(UINT number); /* the handler has run when this returns */
void machine_end_interrupt(UINT number);
unsigned machine_microseconds(void);

#define LINE 64
#define STACK_BYTES 2048
#define MOST_TASKS 16
#define SHOW(call) machine_print("%s = %d\n", #call, (int)(call))
#define SAY(text) machine_print("%s\n", text)

enum { HIGH = 5, MIDDLE = 10, LOW = 15, DIRECTOR = 20 };
static long long stacks[MOST_TASKS][STACK_BYTES / sizeof(long long)];
static ID director, helper, interrupted;
static volatile int finished;

static ID create(FP entry, PRI priority) {
    static int made;
    return tk_cre_tsk(&(T_CTSK){.tskatr = TA_HLNG | TA_RNG0 | TA_USERBUF,
                                .task = entry,
                                .itskpri = priority,
                                .stksz = STACK_BYTES,
                                .bufptr = stacks[made++]});
}

static ID start(FP entry, PRI priority, INT name) {
    const ID id = create(entry, priority);
    tk_sta_tsk(id, name);
    return id;
}

static void rest(void) {
    for (;;) tk_slp_tsk(TMO_FEVR);
}

static void spin(unsigned milliseconds) {
    const unsigned from = machine_microseconds();
    while (machine_microseconds() - from < 1000 * milliseconds) continue;
}

static void announcer(INT name, void *unused) {
    (void)unused;
    for (;;) {
        machine_print("%c runs\n", name);
        tk_slp_tsk(TMO_FEVR);
    }
}

static void spinner(INT name, void *unused) {
    (void)unused;
    machine_print("%c begins\n", name);
    spin(25);
    tk_wup_tsk(helper);
    machine_print("%c ends\n", name);
    rest();
}

static void sleeper(INT name, void *unused) {
    (void)unused;
    tk_slp_tsk(TMO_FEVR);
    tk_slp_tsk(name == 'x' ? 2 : 1);
    machine_print("%c times out\n", name);
    rest();
}

static void handler(UINT number) {
    SHOW(tk_wup_tsk(helper));
    SHOW(tk_wup_tsk(interrupted));
    SHOW(tk_wup_tsk(0));
    SHOW(tk_slp_tsk(TMO_POL));
    SHOW(tk_dis_dsp());
    SHOW(tk_ena_dsp());
    machine_end_interrupt(number);
}

static void priorities(void) {
    SAY("-- a higher priority pre-empts at once");
    helper = start((FP)announcer, HIGH, 'h');
    SHOW(tk_wup_tsk(helper));

    SAY("-- equals take no turns, and a pre-empted task keeps its place");
    tk_dis_dsp();
    start((FP)announcer, LOW, 'l');
    start((FP)spinner, MIDDLE, 'a');
    start((FP)spinner, MIDDLE, 'b');
    tk_ena_dsp();
}

static void dispatch_disabling(void) {
    SAY("-- disabling does not nest, and wake-ups queue");
    SHOW(tk_dis_dsp());
    SHOW(tk_dis_dsp());
    for (int i = 0; i < 3; i++) tk_wup_tsk(helper);
    SHOW(tk_slp_tsk(1));
    SHOW(tk_slp_tsk(TMO_POL));
    spin(25);
    SHOW(tk_ena_dsp());
    SHOW(tk_ena_dsp());
}

static void interrupts(void) {
    SAY("-- a task woken by a handler runs after it");
    interrupted = director;
    SHOW(tk_def_int(LINE, &(T_DINT){.intatr = TA_HLNG, .inthdr = (FP)handler}));
    machine_raise(LINE);
    SAY("-- handlers run while dispatching is disabled");
    tk_dis_dsp();
    machine_raise(LINE);
    SAY("enabling");
    tk_ena_dsp();
    SAY("-- the interrupted task's own wake-ups have queued");
    SHOW(tk_slp_tsk(TMO_FEVR));
    SHOW(tk_slp_tsk(TMO_POL));
    SHOW(tk_slp_tsk(TMO_POL));
}

static void time_sleep(unsigned after_tick_ms, TMO timeout) {
    tk_slp_tsk(1);
    spin(after_tick_ms);
    const unsigned from = machine_microseconds();
    const ER result = tk_slp_tsk(timeout);
    machine_print("%d ms, from %d ms after a tick = %d in %d ms\n", (int)timeout,
                  (int)after_tick_ms, (int)result,
                  (int)((machine_microseconds() - from + 500) / 1000));
}

static void timeouts(void) {
    SAY("-- a timeout ends on a tick, a whole period late at least");
    time_sleep(0, 1);
    time_sleep(0, 10);
    time_sleep(0, 11);
    time_sleep(7, 1);
    time_sleep(7, 10);

    SAY("-- on one tick, the shorter timeout ends first, and then the older");
    const ID x = start((FP)sleeper, MIDDLE, 'x');
    const ID y = start((FP)sleeper, MIDDLE, 'y');
    const ID z = start((FP)sleeper, MIDDLE, 'z');
    tk_slp_tsk(1);
    tk_wup_tsk(x);
    tk_wup_tsk(z);
    tk_wup_tsk(y);
    tk_slp_tsk(30);
}

static ID try_to_create(ATR attributes, PRI priority, SZ stack_bytes) {
    return tk_cre_tsk(&(T_CTSK){.tskatr = TA_HLNG | TA_USERBUF | attributes,
                                .task = (FP)announcer,
                                .itskpri = priority,
                                .stksz = stack_bytes,
                                .bufptr = stacks[MOST_TASKS - 1]});
}

static void errors(void) {
    SAY("-- errors");
    const ID dormant = create((FP)announcer, HIGH);
    SHOW(tk_wup_tsk(dormant));
    SHOW(tk_del_tsk(dormant));
    SHOW(tk_del_tsk(dormant));
    SHOW(tk_sta_tsk(dormant, 0));
    SHOW(tk_wup_tsk(dormant));
    SHOW(tk_sta_tsk(helper, 0));
    SHOW(tk_del_tsk(helper));
    SHOW(tk_wup_tsk(director));
    SHOW(tk_wup_tsk(0));
    SHOW(tk_wup_tsk(-1));
    SHOW(tk_wup_tsk(32));
    SHOW(tk_wup_tsk(33));
    SHOW(tk_slp_tsk(-2));
    SHOW(tk_def_int(5000, NULL));
    SHOW(try_to_create(0, 0, STACK_BYTES));
    SHOW(try_to_create(0, 33, STACK_BYTES));
    SHOW(try_to_create(0, HIGH, 64));
    SHOW(try_to_create(0x80, HIGH, STACK_BYTES));
    ID last;
    int more = 0;
    while ((last = try_to_create(0, 32, STACK_BYTES)) > 0) more++;
    machine_print("%d more tasks, then %d\n", more, (int)last);
}

static void direct(INT name, void *unused) {
    (void)name, (void)unused;
    priorities();
    dispatch_disabling();
    interrupts();
    timeouts();
    errors();
    finished = 1;
    rest();
}

INT usermain(void) {
    director = start((FP)direct, DIRECTOR, 0);
    while (!finished) tk_slp_tsk(500);
    return 0;
}

#ifdef STAND_IN
#include <stdarg.h>
#include <stdio.h>

#include "host.h"

#define MICROSECOND (MILLISECOND / 1000)
static int raised = -1;
static uint32_t returned;

void machine_print(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vprintf(format, values);
    va_end(values);
}

void machine_raise(UINT number) {
    raised = (int)number;
    kernel_look_again(host.now);
    kernel_spend(0);
}

void machine_end_interrupt(UINT number) { (void)number; }

unsigned machine_microseconds(void) {
    kernel_spend(MICROSECOND);
    return (unsigned)(host.now / MICROSECOND);
}

uint64_t hardware_run(uint64_t until) { return until; }
uint64_t hardware_next_event(void) { return NEVER; }

int hardware_take_interrupt(void) {
    const int number = raised;
    raised = -1;
    return number;
}

static void first_task(void) {
    usermain();
    returned = 1;
    rest();
}

int main(void) {
    host.call = host.task_switch = host.interrupt = host.tick = MICROSECOND / 10;
    kernel_boot(first_task);
    kernel_run(5000 * MILLISECOND, &returned);
    return !returned;
}
#endif
