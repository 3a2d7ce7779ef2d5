/* The AXI DMA in simple mode (PG021), and the core behind it. */
#include "tasks.h"

#define SEND(name) (QI_DMA_BASE + QI_DMA_SEND + QI_DMA_##name)
#define RECEIVE(name) (QI_DMA_BASE + QI_DMA_RECEIVE + QI_DMA_##name)
#define CORE(name) (QI_CORE_ADDRESS + QI_REG_##name)
#define INTERRUPTS (QI_DMA_DONE_INTERRUPT | QI_DMA_ERROR_INTERRUPT)
#define STOPPED (QI_DMA_HALTED | QI_DMA_INTERNAL_ERROR | QI_DMA_SLAVE_ERROR | QI_DMA_DECODE_ERROR)
/* A reset takes some tens of cycles, and a look takes about as long. */
#define MOST_LOOKS 200

typedef struct {
    uint16_t words[QI_TILE_HEADER_WORDS];
} __attribute__((aligned(QI_BEAT_BYTES), may_alias)) header_block;

/* A packet must be contiguous, so a slice's header is laid over the 32 bytes before its body for
 * as long as it is being sent. The DMA has read those bytes already, but a retry needs them. */
static header_block *overlaid, covered;

static void uncover(void) {
    if (overlaid) *overlaid = covered;
    overlaid = NULL;
    qi.sending = false;
}

void qi_send(const qi_slice *slice) {
    const uint32_t offset = slice->job->given.request + slice->cut.body.at;
    header_block header;
    slice->job->kind->slice_header(slice, header.words);
    overlaid = (header_block *)(void *)qi_words(offset);
    covered = *overlaid;
    *overlaid = header;
    qi_board_barrier();
    qi_board_write(SEND(ADDRESS), qi.config.region_address + offset);
    qi_board_write(SEND(LENGTH), QI_HEADER_BYTES + slice->cut.body.size);
    qi.sending = true;
}

void qi_receive(const qi_slice *slice) {
    const uint32_t offset = slice->job->given.reply + slice->cut.reply.at;
    qi_board_write(RECEIVE(ADDRESS), qi.config.region_address + offset);
    qi_board_write(RECEIVE(LENGTH), slice->cut.reply.size);
    qi.receiving = true;
}

static enum qi_progress progress(uint32_t status_address) {
    const uint32_t status = qi_board_read(status_address);
    return status & STOPPED ? QI_FAILED : status & QI_DMA_IDLE ? QI_ENDED : QI_RUNNING;
}

enum qi_progress qi_send_progress(void) {
    const enum qi_progress found = progress(SEND(STATUS));
    if (found == QI_ENDED) uncover();
    return found;
}

enum qi_progress qi_receive_progress(const qi_slice *slice) {
    const enum qi_progress found = progress(RECEIVE(STATUS));
    if (found != QI_ENDED) return found;
    qi.receiving = false;
    if (qi_board_read(RECEIVE(LENGTH)) != slice->cut.reply.size) return QI_FAILED;
    qi_board_barrier();
    const uint32_t end = slice->job->given.reply + qi_end(slice->cut.reply);
    return QI_FIELD(*qi_words(end - QI_BEAT_BYTES), STATUS_FAULT) ? QI_FAILED : QI_ENDED;
}

void qi_dma_interrupt(UINT number) {
    const uint32_t status = number == QI_IRQ_SEND ? SEND(STATUS) : RECEIVE(STATUS);
    qi_board_write(status, INTERRUPTS);
    qi_wake(QI_DISPATCHER);
    qi_board_barrier(); /* the line must have dropped before the interrupt ends */
    qi_board_end_interrupt(number);
}

static bool clears(uint32_t address, uint32_t bit) {
    for (int look = 0; look < MOST_LOOKS; look++) {
        if (!(qi_board_read(address) & bit)) return true;
    }
    return false;
}

static bool reset_dma(void) {
    qi_board_write(SEND(CONTROL), QI_DMA_RESET);
    return clears(SEND(CONTROL), QI_DMA_RESET);
}

static bool is_our_core(void) {
    const uint32_t geometry = qi_board_read(CORE(GEOMETRY));
    return qi_board_read(CORE(ID)) == QI_CORE_ID &&
           QI_FIELD(qi_board_read(CORE(VERSION)), VERSION_MAJOR) == QI_CORE_VERSION_MAJOR &&
           QI_FIELD(geometry, GEOMETRY_LANES) == QI_LANES &&
           QI_FIELD(geometry, GEOMETRY_MAX_ROW) == QI_LONGEST_ROW;
}

/* Empties the DMA and the core, so that every unfinished slice is to be sent again. Says whether
 * they are ready for it. */
bool qi_reset_hardware(void) {
    const bool halted = reset_dma();
    uncover();
    qi.receiving = false;
    qi.sent = qi.done;
    qi_board_write(CORE(CONTROL), 1u << QI_CONTROL_DISCARD_AT);
    /* Reading also lets the discard act. A halted DMA takes in a few beats: hence two resets. */
    if (!halted || !is_our_core() || !reset_dma()) return false;
    qi_board_write(SEND(CONTROL), QI_DMA_RUN | INTERRUPTS);
    qi_board_write(RECEIVE(CONTROL), QI_DMA_RUN | INTERRUPTS);
    return clears(SEND(STATUS), QI_DMA_HALTED) && clears(RECEIVE(STATUS), QI_DMA_HALTED);
}
