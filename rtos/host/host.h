/* A Zynq in virtual time, for running the unchanged tasks on a PC. Times are in picoseconds. */
#ifndef QIATTN_HOST_H
#define QIATTN_HOST_H

#include <stdbool.h>
#include <stdint.h>
#include <tk/tkernel.h>

#include "qiattn_engine.h"
#include "qiattn_tile.h"

#define API __attribute__((visibility("default")))
#define NEVER UINT64_MAX
#define MILLISECOND UINT64_C(1000000000)

/* qiattn_sim.rtos.system mirrors this, and fills in the first part. */
typedef struct {
    /* What each thing takes. */
    uint64_t block, call, task_switch, interrupt, tick, register_access, dma_start, cycle;
    uint64_t prescale; /* by which the global timer is slowed */
    uint64_t now;
    uint64_t processor_busy; /* the time spent on the first six above */
    uint64_t mishaps;        /* bits of `enum mishap`: each happens once, but for a death */
} host_state;
extern API host_state host;

enum mishap {
    LOST_INTERRUPT = 1,
    HANG = 2,
    SEND_ERROR = 4,
    RECEIVE_ERROR = 8,
    DEAD_CORE = 16,
    DEAD_ENGINE = 32,
};

static inline bool happens(enum mishap mishap) {
    const bool due = host.mishaps & mishap;
    host.mishaps &= ~(uint64_t)mishap;
    return due;
}

static inline uint64_t earlier(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t later(uint64_t a, uint64_t b) { return a > b ? a : b; }

/* kernel.c */
void kernel_boot(void (*first_task)(void));
void kernel_run(uint64_t until, const volatile uint32_t *stop_on_change);
void kernel_spend(uint64_t time);
void kernel_look_again(uint64_t at);

/* What the kernel needs of the hardware around it: board.c. */
uint64_t hardware_run(uint64_t until); /* gives when it stopped: sooner, if something happened */
uint64_t hardware_next_event(void);
int hardware_take_interrupt(void); /* its number, or -1 */

/* The core or the engine, as its DMA sees it: rtl.c or formula.c. These count in cycles. */
enum { CORE, ENGINE, UNITS };
enum { SENDER, RECEIVER };
typedef struct {
    void (*begin)(int unit, int channel, uint8_t *memory, uint32_t bytes, uint64_t cycle);
    void (*drop_transfers)(int unit);
    uint64_t (*run)(int unit, uint64_t from, uint64_t until); /* stops when it ends a transfer */
    uint64_t (*next_event)(int unit, uint64_t from);
    uint32_t (*read)(int unit, uint32_t offset);
    void (*write)(int unit, uint32_t offset, uint32_t value);
} unit_model;
extern const unit_model *host_units[UNITS]; /* NULL for one that is absent */
static inline uint32_t beat_bytes(int unit) { return unit == CORE ? 2 * QI_LANES : QI_ENGINE_BEAT; }

/* axi_dma.c */
void dma_connect(uint8_t *memory, uint32_t address, uint32_t bytes);
uint32_t dma_read(int unit, uint32_t offset);
void dma_write(int unit, uint32_t offset, uint32_t value);
bool dma_is_busy(int unit);
bool dma_interrupts(int unit, int channel);
uint64_t dma_next_beginning(void);
void dma_begin_due(uint64_t time, uint64_t cycle);
void dma_end(int unit, int channel, uint32_t bytes, bool is_whole_packet, uint64_t cycle);

#endif
