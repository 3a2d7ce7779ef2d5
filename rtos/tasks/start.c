/* Checks the settings, lays out the shared region, and starts the tasks. */
#include "tasks.h"

#define STACK_BYTES 2048
/* Any longer, and a slice could outgrow the DMA's lengths. */
#define MOST_SLICE_CYCLES ((1u << (QI_DMA_LENGTH_BITS - 1)) / QI_BEAT_BYTES)

qi_state qi;
static qi_job jobs[QI_RING_SLOTS];
static uint64_t stacks[QI_TASKS][STACK_BYTES / sizeof(uint64_t)];

static const FP ENTRIES[QI_TASKS] = {
    [QI_DISPATCHER] = (FP)qi_dispatcher,
    [QI_MONITOR] = (FP)qi_monitor,
    [QI_INTAKE] = (FP)qi_intake,
    [QI_FALLBACK] = (FP)qi_fallback,
};
static const struct {
    UINT number;
    FP handler;
} LINES[] = {
    {QI_IRQ_SEND, (FP)qi_dma_interrupt},
    {QI_IRQ_RECEIVE, (FP)qi_dma_interrupt},
    {QI_RING_DOORBELL, (FP)qi_doorbell_interrupt},
    {QI_IRQ_ENGINE_SEND, (FP)qi_dma_interrupt},
    {QI_IRQ_ENGINE_RECEIVE, (FP)qi_dma_interrupt},
};

/* Without caches, the engine's two lines are left to the rest of the design. */
static unsigned line_count(const qi_config *config) {
    return (unsigned)(sizeof LINES / sizeof *LINES) - (config->cache_bytes ? 0 : 2);
}

static bool has_room_for_caches(const qi_config *config) {
    const uint32_t end = config->region_address + config->region_bytes;
    return config->cache_bytes < config->region_bytes - QI_RING_ARENA_START &&
           (!config->cache_bytes || (end && (end | config->cache_bytes) % QI_ENGINE_BLOCK == 0));
}

static bool is_valid(const qi_config *config) {
    for (int tile_class = 0; tile_class < QI_RING_CLASSES; tile_class++) {
        if (config->allowed_per_mille[tile_class] > 1000) return false;
    }
    return config->region && config->region_bytes > QI_RING_ARENA_START &&
           ((uintptr_t)config->region | config->region_address) % QI_RING_ALIGNMENT == 0 &&
           config->region_bytes - 1 <= ~config->region_address && has_room_for_caches(config) &&
           config->policy <= QI_POLICY_EDF && config->ticks_per_ms &&
           config->ticks_per_ms >> 8 < config->cycles_per_ms && config->slice_cycles &&
           config->slice_cycles <= MOST_SLICE_CYCLES;
}

/* Leaves no task behind if it fails. */
static ER create(const qi_config *config) {
    ER result = E_OK;
    for (int task = 0; task < QI_TASKS && result >= E_OK; task++) {
        T_CTSK wanted = {
            .tskatr = TA_HLNG | TA_RNG0 | TA_USERBUF,
            .task = ENTRIES[task],
            .itskpri = config->priority + task,
            .stksz = STACK_BYTES,
            .bufptr = stacks[task],
        };
        result = qi.tasks[task] = tk_cre_tsk(&wanted);
    }
    for (unsigned line = 0; line < line_count(config) && result >= E_OK; line++) {
        T_DINT wanted = {.intatr = TA_HLNG, .inthdr = LINES[line].handler};
        result = tk_def_int(LINES[line].number, &wanted);
    }
    if (result >= E_OK) return E_OK;
    for (int task = 0; task < QI_TASKS; task++) {
        if (qi.tasks[task] > 0) (void)tk_del_tsk(qi.tasks[task]);
        qi.tasks[task] = 0;
    }
    return result;
}

static void lay_out(const qi_config *config) {
    qi.config = *config;
    qi.config.ticks_per_ms /= qi_board_start_clock();
    qi.ticks_per_cycle = (uint32_t)(((uint64_t)qi.config.ticks_per_ms << 16) / config->cycles_per_ms);
    qi.waiting_end = &qi.waiting;
    qi.finished_end = &qi.finished;
    for (qi_job *job = jobs; job < jobs + QI_RING_SLOTS; job++) {
        job->next = qi.spare;
        qi.spare = job;
    }
    __builtin_memset(config->region, 0, QI_RING_ARENA_START);
    qi.shared = config->region;
    qi.shared->version = QI_RING_VERSION;
    qi.shared->region_bytes = config->region_bytes;
    qi.shared->ticks_per_ms = qi.config.ticks_per_ms;
    qi.shared->cache_address = config->region_address + qi_arena_end();
    qi.shared->cache_bytes = config->cache_bytes;
    qi.shared->started_at = qi_board_now();
    for (uint32_t unit = 0; unit < QI_UNITS; unit++) {
        qi.units[unit].design = &qi_designs[unit];
        qi.units[unit].rings = QI_RING_DMA_START + unit * QI_RING_DMA_BYTES;
    }
    qi.units[QI_CORE].down_flag = &qi.shared->core_down;
    qi.units[QI_ENGINE].down_flag = &qi.shared->engine_down;
}

ER qi_start(const qi_config *config) {
    if (qi.shared) return E_OBJ;
    if (!config || !is_valid(config)) return E_PAR;
    const ER result = create(config);
    if (result < E_OK) return result;
    lay_out(config);
    for (int unit = 0; unit < QI_UNITS; unit++) qi_revive(&qi.units[unit], true);

    /* These cannot fail: the tasks have just been made. */
    for (int task = 0; task < QI_TASKS; task++) (void)tk_sta_tsk(qi.tasks[task], 0);
    for (unsigned line = 0; line < line_count(config); line++) {
        qi_board_enable_interrupt(LINES[line].number, LINES[line].number != QI_RING_DOORBELL);
    }
    qi_board_barrier();
    qi.shared->magic = QI_RING_MAGIC;
    return E_OK;
}
