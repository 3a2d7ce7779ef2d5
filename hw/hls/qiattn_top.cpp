// Tiles on two AXI4-Streams, around the same row source as the processor's kernel.
#include "qiattn_top.h"

#include "qiattn_row.h"

static_assert(QI_LANES * QI_HALF_BITS <= 64, "a beat is handled as one 64-bit number");

// Reads `count` words, or up to TLAST. Gives the words read.
static uint32_t receive(qi_stream &stream, uint16_t *words, uint32_t count, bool &ended)
{
#pragma HLS INLINE
    uint32_t beat = 0;
    for (; beat < count / QI_LANES && !ended; beat++) {
#pragma HLS PIPELINE II = 1
        const qi_beat in = stream.read();
        const uint64_t data = in.data.to_uint64();
        for (uint32_t lane = 0; lane < QI_LANES; lane++)
            words[beat * QI_LANES + lane] = (uint16_t)(data >> lane * QI_HALF_BITS);
        ended = in.last;
    }
    return beat * QI_LANES;
}

static void send_beat(qi_stream &stream, uint64_t data, bool last)
{
#pragma HLS INLINE
    qi_beat out;
    out.data = data;
    out.keep = -1;
    out.strb = -1;
    out.last = last;
    stream.write(out);
}

static void send_row(qi_stream &stream, const uint16_t *words, uint32_t count)
{
#pragma HLS INLINE
    for (uint32_t beat = 0; beat < count / QI_LANES; beat++) {
#pragma HLS PIPELINE II = 1
        uint64_t data = 0;
        for (uint32_t lane = 0; lane < QI_LANES; lane++)
            data |= (uint64_t)words[beat * QI_LANES + lane] << lane * QI_HALF_BITS;
        send_beat(stream, data, false);
    }
}

// Answers the rows, unless there is a fault. The order of the checks is the core's.
static uint32_t answer(qi_stream &in, qi_stream &out, const uint16_t *header, bool &ended)
{
#pragma HLS INLINE
    static uint16_t row[QI_LONGEST_ROW];
    static int32_t work[QI_LONGEST_ROW];
    const int lanes = QI_LANES;  // a pragma does not expand macros
#pragma HLS ARRAY_PARTITION variable = row type = cyclic factor = lanes
    (void)lanes;

    if (ended)
        return QI_FAULT_EARLY_END;
    if (!qi_accepts(header))
        return QI_FAULT_BAD_HEADER;
    const qi_settings settings = qi_settings_of(header);
    for (uint32_t left = QI_HEADER_FIELD(header, ROWS); left; left--) {
        receive(in, row, QI_LANES, ended);
        const uint32_t length = row[0], words = qi_row_words(length);
        if (!words)
            return QI_FAULT_BAD_LENGTH;
        if (receive(in, row, words, ended) < words || (ended && left > 1))
            return QI_FAULT_EARLY_END;
        if (!ended && left == 1)
            return QI_FAULT_MISSING_END;
        const uint16_t status = qi_row(&settings, length, row, work);
        send_row(out, row, words);
        send_beat(out, status, ended);
    }
    return QI_FAULT_NONE;
}

void qiattn_top(qi_stream &s_axis, qi_stream &m_axis)
{
#pragma HLS INTERFACE mode = axis port = s_axis
#pragma HLS INTERFACE mode = axis port = m_axis
#pragma HLS INTERFACE mode = ap_ctrl_none port = return
    // After a missing TLAST, what follows is a new tile only if it starts with the magic word.
    static bool maybe_rest = false;
#pragma HLS RESET variable = maybe_rest
    uint16_t header[QI_TILE_HEADER_WORDS];
#pragma HLS ARRAY_PARTITION variable = header type = complete

    bool ended = false;
    receive(s_axis, header, QI_LANES, ended);
    const bool is_rest = maybe_rest && header[QI_HEADER_MAGIC_AT / QI_HALF_BITS] != QI_TILE_MAGIC;
    maybe_rest = false;
    if (!is_rest) {
        receive(s_axis, header + QI_LANES, QI_TILE_HEADER_WORDS - QI_LANES, ended);
        const uint32_t fault = answer(s_axis, m_axis, header, ended);
        if (fault)
            send_beat(m_axis, fault << QI_STATUS_FAULT_AT, true);
        maybe_rest = fault == QI_FAULT_MISSING_END;
    }
    while (!ended && !maybe_rest) {
#pragma HLS PIPELINE II = 1
        ended = s_axis.read().last;
    }
}
