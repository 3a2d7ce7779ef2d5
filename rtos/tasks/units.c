/* What the core and the engine each need, and how either is reset. */
#include "tasks.h"

#define CORE(name) (QI_CORE_ADDRESS + QI_REG_##name)
#define ENGINE(name) (QI_ENGINE_ADDRESS + QI_ENGINE_REG_##name)
#define FAULT(name) (1u << QI_ENGINE_FAULT_##name)
/* The engine stays busy until memory has answered its open bursts. */
#define MOST_LOOKS 1000

static bool prepare_core(void) {
    const uint32_t geometry = qi_board_read(CORE(GEOMETRY));
    return qi_board_read(CORE(ID)) == QI_CORE_ID &&
           QI_FIELD(qi_board_read(CORE(VERSION)), VERSION_MAJOR) == QI_CORE_VERSION_MAJOR &&
           QI_FIELD(geometry, GEOMETRY_LANES) == QI_LANES &&
           QI_FIELD(geometry, GEOMETRY_MAX_ROW) == QI_LONGEST_ROW;
}

static bool prepare_engine(void) {
    if (qi_board_read(ENGINE(ID)) != QI_ENGINE_ID) return false;
    if (QI_FIELD(qi_board_read(ENGINE(VERSION)), VERSION_MAJOR) != QI_ENGINE_VERSION_MAJOR) {
        return false;
    }
    for (int look = 0; QI_FIELD(qi_board_read(QI_ENGINE_ADDRESS + QI_REG_STATE), STATE_BUSY);) {
        if (++look == MOST_LOOKS) return false;
    }
    qi_board_write(ENGINE(WINDOW_START), qi.config.region_address + qi_arena_end());
    qi_board_write(ENGINE(WINDOW_STOP), qi.config.region_address + qi.config.region_bytes);
    return true;
}

const qi_design qi_designs[QI_UNITS] = {
    /* The firmware checks every row itself, so no fault of the core's can be the tile's own. */
    [QI_CORE] = {
        .registers = QI_CORE_ADDRESS,
        .dma = QI_CORE_DMA_ADDRESS,
        .send_line = QI_IRQ_SEND,
        .receive_line = QI_IRQ_RECEIVE,
        .beat_bytes = QI_BEAT_BYTES,
        .overlaps = true,
        .prepare = prepare_core,
    },
    /* A slice that waited at the engine's input would make an urgent step wait for two. */
    [QI_ENGINE] = {
        .registers = QI_ENGINE_ADDRESS,
        .dma = QI_ENGINE_DMA_ADDRESS,
        .send_line = QI_IRQ_ENGINE_SEND,
        .receive_line = QI_IRQ_ENGINE_RECEIVE,
        .beat_bytes = QI_ENGINE_BEAT,
        .overlaps = false,
        .refusals = FAULT(BAD_HEADER) | FAULT(EARLY_END) | FAULT(MISSING_END) | FAULT(CACHE_FULL),
        .prepare = prepare_engine,
    },
};

static bool reset(qi_unit *unit) {
    unit->sending = false;
    unit->sent = unit->done;
    /* With no memory for caches, the design need not have an engine. */
    if (unit == &qi.units[QI_ENGINE] && !qi.config.cache_bytes) return false;
    const bool halted = qi_dma_reset(unit);
    qi_board_write(unit->design->registers + QI_REG_CONTROL, 1u << QI_CONTROL_DISCARD_AT);
    /* Preparing also lets the discard act. A halted DMA takes in a few beats: hence two resets. */
    return halted && unit->design->prepare() && qi_dma_reset(unit) && qi_dma_run(unit);
}

/* Empties the unit and its DMA, so that every unfinished slice is to be done again. The unit is
 * then up, unless the reset failed or it is not worth trying. */
void qi_revive(qi_unit *unit, bool is_worth_trying) {
    const bool is_up = reset(unit) && is_worth_trying;
    unit->state = is_up ? QI_UP : QI_DOWN;
    unit->reset_at = qi_board_now();
    *unit->down_flag = !is_up;
}
