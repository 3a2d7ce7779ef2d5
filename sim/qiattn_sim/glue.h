// Shared by glue.cpp and the firmware's simulated board. core.py mirrors it.
#pragma once

#include <stdint.h>

// What is still to cross the two streams. Every clock cycle advances it.
typedef struct {
    const uint8_t *source;
    uint64_t source_beats;
    uint8_t *sink;
    uint64_t sink_beats;
    uint64_t cycle;
    uint8_t source_tlast;  // whether the last source beat carries TLAST
    uint8_t sink_ended;    // set by TLAST; the sink takes nothing until it is cleared
    uint8_t irq;
} Streams;
