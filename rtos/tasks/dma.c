/* A unit's AXI DMA, in scatter-gather mode (PG021). */
#include <stddef.h>

#include "tasks.h"

#define SEND(unit, name) ((unit)->design->dma + QI_DMA_SEND + QI_DMA_##name)
#define RECEIVE(unit, name) ((unit)->design->dma + QI_DMA_RECEIVE + QI_DMA_##name)
#define INTERRUPTS (QI_DMA_DONE_INTERRUPT | QI_DMA_ERROR_INTERRUPT)
/* A reset takes some tens of cycles, and a look takes about as long. */
#define MOST_LOOKS 200

typedef volatile uint32_t descriptor[QI_DMA_DESCRIPTOR_WORDS];

/* One for each of a unit's slices, joined in a circle. A request is sent from two places, so that
 * each slice can have a header of its own while the job's request stays as it is. */
typedef struct {
    descriptor send_header, send_body, receive;
    _Alignas(sizeof(descriptor)) uint16_t header[QI_TILE_HEADER_WORDS];
} transfer;
_Static_assert(QI_RING_DEPTH * sizeof(transfer) == QI_RING_DMA_BYTES, "their room in the region");

static uint32_t offset_of(const qi_unit *unit, uint32_t count) {
    return unit->rings + count % QI_RING_DEPTH * (uint32_t)sizeof(transfer);
}

static transfer *transfer_at(const qi_unit *unit, uint32_t count) {
    return (transfer *)(void *)qi_words(offset_of(unit, count));
}

#define ADDRESS(unit, count, member) \
    (qi.config.region_address + offset_of(unit, count) + (uint32_t)offsetof(transfer, member))

static bool clears(uint32_t address, uint32_t bit) {
    for (int look = 0; look < MOST_LOOKS; look++) {
        if (!(qi_board_read(address) & bit)) return true;
    }
    return false;
}

static uint32_t control(uint32_t packets_to_an_interrupt, bool interrupts) {
    return QI_DMA_RUN | QI_DMA_ERROR_INTERRUPT | (interrupts ? QI_DMA_DONE_INTERRUPT : 0) |
           packets_to_an_interrupt << QI_DMA_THRESHOLD_AT;
}

/* Drops every transfer, and leaves both channels halted. */
bool qi_dma_reset(const qi_unit *unit) {
    qi_board_write(SEND(unit, CONTROL), QI_DMA_RESET);
    return clears(SEND(unit, CONTROL), QI_DMA_RESET);
}

/* Makes a halted DMA ready for the unit's next slice. */
bool qi_dma_run(qi_unit *unit) {
    for (uint32_t count = 0; count < QI_RING_DEPTH; count++) {
        transfer *own = transfer_at(unit, count);
        own->send_header[QI_DMA_NEXT_WORD] = ADDRESS(unit, count, send_body);
        own->send_body[QI_DMA_NEXT_WORD] = ADDRESS(unit, count + 1, send_header);
        own->receive[QI_DMA_NEXT_WORD] = ADDRESS(unit, count + 1, receive);
    }
    unit->batch = 1;
    unit->hears_replies = true;
    qi_board_barrier();
    qi_board_write(SEND(unit, CURRENT), ADDRESS(unit, unit->sent, send_header));
    qi_board_write(RECEIVE(unit, CURRENT), ADDRESS(unit, unit->sent, receive));
    qi_board_write(SEND(unit, CONTROL), control(1, unit->design->overlaps));
    qi_board_write(RECEIVE(unit, CONTROL), control(1, true));
    return clears(SEND(unit, STATUS), QI_DMA_HALTED) && clears(RECEIVE(unit, STATUS), QI_DMA_HALTED);
}

/* Asks for one interrupt, when this many more slices have gone in. None may be going in now. */
void qi_dma_expect(qi_unit *unit, uint32_t batch) {
    if (batch != unit->batch) {
        qi_board_write(SEND(unit, CONTROL), control(batch, unit->design->overlaps));
    }
    unit->batch = batch;
}

/* A reply that ended unheard raises its interrupt as soon as they are heard again. */
void qi_dma_hear_replies(qi_unit *unit, bool wanted) {
    if (wanted != unit->hears_replies) qi_board_write(RECEIVE(unit, CONTROL), control(1, wanted));
    unit->hears_replies = wanted;
}

static void describe(descriptor words, uint32_t address, uint32_t order) {
    words[QI_DMA_BUFFER_WORD] = address;
    words[QI_DMA_ORDER_WORD] = order;
    words[QI_DMA_OUTCOME_WORD] = 0;
}

/* Counts the unit's next slice as sent. It starts at the next qi_dma_launch. */
void qi_dma_queue(qi_unit *unit) {
    const uint32_t count = unit->sent++, region = qi.config.region_address;
    const qi_slice *slice = qi_slice_at(unit, count);
    const qi_descriptor *given = &slice->job->given;
    const qi_cut *cut = &slice->cut;
    transfer *own = transfer_at(unit, count);
    slice->job->kind->slice_header(slice, own->header);
    describe(own->send_header, ADDRESS(unit, count, header), QI_HEADER_BYTES | QI_DMA_BEGINS_PACKET);
    describe(own->send_body, region + given->request + QI_HEADER_BYTES + cut->body.at,
             cut->body.size | QI_DMA_ENDS_PACKET);
    describe(own->receive, region + given->reply + cut->reply.at, cut->reply.size);
}

void qi_dma_launch(const qi_unit *unit) {
    qi_board_barrier();
    qi_board_write(SEND(unit, TAIL), ADDRESS(unit, unit->sent - 1, send_body));
    qi_board_write(RECEIVE(unit, TAIL), ADDRESS(unit, unit->sent - 1, receive));
}

bool qi_dma_has_stopped(const qi_unit *unit) {
    const uint32_t sending = qi_board_read(SEND(unit, STATUS));
    return (sending | qi_board_read(RECEIVE(unit, STATUS))) & QI_DMA_STOPPED;
}

bool qi_dma_has_sent(const qi_unit *unit, uint32_t count) {
    return transfer_at(unit, count)->send_body[QI_DMA_OUTCOME_WORD] & QI_DMA_COMPLETE;
}

/* How the reply to the unit's oldest slice stands. */
enum qi_progress qi_dma_reply(qi_unit *unit) {
    const uint32_t outcome = transfer_at(unit, unit->done)->receive[QI_DMA_OUTCOME_WORD];
    if (!(outcome & QI_DMA_COMPLETE)) return QI_RUNNING;
    const qi_slice *slice = qi_slice_at(unit, unit->done);
    const uint32_t bytes = outcome & QI_DMA_LENGTH_MASK, beat = unit->design->beat_bytes;
    const uint32_t flags = outcome & ~(uint32_t)(QI_DMA_LENGTH_MASK | QI_DMA_BEGINS_PACKET);
    if (flags != (QI_DMA_COMPLETE | QI_DMA_ENDS_PACKET)) return QI_FAILED;
    if (bytes < beat || bytes > slice->cut.reply.size) return QI_FAILED;

    qi_board_barrier();
    const uint32_t status = *qi_words(slice->job->given.reply + slice->cut.reply.at + bytes - beat);
    const uint32_t fault = QI_FIELD(status, STATUS_FAULT);
    if (unit->design->refusals >> fault & 1) return QI_BAD_TILE;
    const bool is_whole = bytes == slice->cut.reply.size && qi_dma_has_sent(unit, unit->done);
    return is_whole && !fault ? QI_ENDED : QI_FAILED;
}

void qi_dma_interrupt(UINT number) {
    for (const qi_unit *unit = qi.units; unit < qi.units + QI_UNITS; unit++) {
        if (number == unit->design->send_line) qi_board_write(SEND(unit, STATUS), INTERRUPTS);
        if (number == unit->design->receive_line) qi_board_write(RECEIVE(unit, STATUS), INTERRUPTS);
    }
    qi_wake(QI_DISPATCHER);
    qi_board_barrier(); /* the line must have dropped before the interrupt ends */
    qi_board_end_interrupt(number);
}
