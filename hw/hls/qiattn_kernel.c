/* Tiles in memory, for a processor. */
#include "qiattn_kernel.h"

#include <string.h>

#include "qiattn_row.h"

/* The caller's buffers may be uncached, where each access goes to DRAM. So a row comes here in
 * one copy, which uses wide accesses, and leaves with its status in another. */
static _Alignas(uint64_t) uint16_t row[QI_LONGEST_ROW + QI_LANES];
static int32_t work[QI_LONGEST_ROW];

int qi_header_is_valid(const uint16_t header[QI_TILE_HEADER_WORDS])
{
    return qi_accepts(header);
}

uint32_t qi_kernel_tile(const uint16_t header[QI_TILE_HEADER_WORDS], const uint16_t *rows,
                        uint32_t words, uint16_t *reply)
{
    /* The order of the checks is the core's. */
    if (!words)
        return QI_FAULT_EARLY_END;
    _Alignas(uint64_t) uint16_t fields[QI_TILE_HEADER_WORDS];
    memcpy(fields, header, sizeof fields);
    if (!qi_accepts(fields))
        return QI_FAULT_BAD_HEADER;

    const qi_settings settings = qi_settings_of(fields);
    for (uint32_t left = QI_HEADER_FIELD(fields, ROWS); left; left--) {
        if (words < QI_LANES)
            return QI_FAULT_EARLY_END;
        const uint32_t length = *(const volatile uint16_t *)rows;
        const uint32_t padded = qi_row_words(length), taken = padded + QI_LANES;
        if (!padded)
            return QI_FAULT_BAD_LENGTH;
        if (words < taken)
            return QI_FAULT_EARLY_END;

        memcpy(row, rows + QI_LANES, padded * sizeof *row);
        const uint16_t status = qi_row(&settings, length, row, work);
        for (uint32_t lane = 0; lane < QI_LANES; lane++)
            row[padded + lane] = lane ? 0 : status;
        memcpy(reply, row, taken * sizeof *row);
        rows += taken;
        reply += taken;
        words -= taken;
    }
    return words ? QI_FAULT_MISSING_END : QI_FAULT_NONE;
}
