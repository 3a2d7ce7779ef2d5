/* Tasks for μT-Kernel 3.0 that schedule tiles onto the core and the engine.
 * docs/rtos.md is the manual. */
#ifndef QIATTN_RTOS_H
#define QIATTN_RTOS_H

#include <stdint.h>
#include <tk/tkernel.h>

#include "qiattn_ring.h"

typedef struct {
    /* The memory shared with the host: not cached, and aligned to QI_RING_ALIGNMENT. */
    void *region;
    uint32_t region_bytes;
    uint32_t region_address; /* as the DMA sees it */
    uint32_t policy;         /* QI_POLICY_* */
    uint32_t ticks_per_ms;   /* of qi_board_now, before the timer's prescaler */
    uint32_t cycles_per_ms;  /* of the core; fewer, if the memory cannot keep up with it */
    uint32_t slice_cycles;   /* the longest that one tile keeps another from starting */
    uint32_t allowed_per_mille[QI_RING_CLASSES]; /* each class's allowed violation rate */
    PRI priority;                                /* the tasks take this and the next three */
    void (*on_warning)(uint32_t tile_class);     /* optional; called by the monitor task */
    /* The end of the region that is for the engine's caches. It and that end's address are
     * multiples of 128. With 0, the engine is not used. */
    uint32_t cache_bytes;
} qi_config;

/* For a PYNQ-Z1 or Z2 and the default bitstream. The region is yours to fill in. */
#define QI_DEFAULT_CONFIG                                                                   \
    {                                                                                       \
        .policy = QI_POLICY_PRIORITY, .ticks_per_ms = 325000, .cycles_per_ms = 142857,      \
        .slice_cycles = 65536, .allowed_per_mille = {20, 30, 50, 80}, .priority = 4,        \
    }

/* Starts the tasks, from a task, once the bitstream is loaded. Gives E_OK; E_PAR for a bad
 * setting; E_OBJ if they run already; or the kernel's error. */
ER qi_start(const qi_config *config);

#endif
