/* Checks the settings, lays out the shared region, and starts the tasks. */
#include "tasks.h"

#define STACK_BYTES 2048
/* Any longer, and a slice could outgrow the DMA's length register. */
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
};
#define LINE_COUNT (sizeof LINES / sizeof *LINES)

static bool is_valid(const qi_config *config) {
    for (int tile_class = 0; tile_class < QI_RING_CLASSES; tile_class++) {
        if (config->allowed_per_mille[tile_class] > 1000) return false;
    }
    return config->region && config->region_bytes > QI_RING_ARENA_START &&
           ((uintptr_t)config->region | config->region_address) % QI_RING_ALIGNMENT == 0 &&
           config->region_bytes - 1 <= ~config->region_address &&
           config->policy <= QI_POLICY_EDF && config->ticks_per_ms &&
           config->ticks_per_ms >> 8 < config->cycles_per_ms && config->slice_cycles &&
           config->slice_cycles <= MOST_SLICE_CYCLES;
}

/* Leaves no task behind if it fails. */
static ER create(PRI priority) {
    ER result = E_OK;
    for (int task = 0; task < QI_TASKS && result >= E_OK; task++) {
        T_CTSK wanted = {
            .tskatr = TA_HLNG | TA_RNG0 | TA_USERBUF,
            .task = ENTRIES[task],
            .itskpri = priority + task,
            .stksz = STACK_BYTES,
            .bufptr = stacks[task],
        };
        result = qi.tasks[task] = tk_cre_tsk(&wanted);
    }
    for (unsigned line = 0; line < LINE_COUNT && result >= E_OK; line++) {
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
    qi.ticks_per_cycle = (uint32_t)(((uint64_t)config->ticks_per_ms << 16) / config->cycles_per_ms);
    qi.finished_end = &qi.finished;
    for (qi_job *job = jobs; job < jobs + QI_RING_SLOTS; job++) {
        job->next = qi.spare;
        qi.spare = job;
    }
    __builtin_memset(config->region, 0, sizeof(qi_shared));
    qi.shared = config->region;
    qi.shared->version = QI_RING_VERSION;
    qi.shared->region_bytes = config->region_bytes;
    qi.shared->ticks_per_ms = config->ticks_per_ms;
}

ER qi_start(const qi_config *config) {
    if (qi.shared) return E_OBJ;
    if (!config || !is_valid(config)) return E_PAR;
    const ER result = create(config->priority);
    if (result < E_OK) return result;
    lay_out(config);
    qi_board_start_clock();
    qi.down_at = qi_board_now();
    qi.core = qi_reset_hardware() ? QI_UP : QI_DOWN;
    qi.shared->core_down = qi.core == QI_DOWN;

    /* These cannot fail: the tasks have just been made. */
    for (int task = 0; task < QI_TASKS; task++) (void)tk_sta_tsk(qi.tasks[task], 0);
    for (unsigned line = 0; line < LINE_COUNT; line++) {
        qi_board_enable_interrupt(LINES[line].number, LINES[line].number != QI_RING_DOORBELL);
    }
    qi_board_barrier();
    qi.shared->magic = QI_RING_MAGIC;
    return E_OK;
}
