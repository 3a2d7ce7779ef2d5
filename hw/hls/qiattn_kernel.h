/* The fixed-point operator in C, bit for bit the core's. */
#ifndef QIATTN_KERNEL_H
#define QIATTN_KERNEL_H

#include <stdint.h>

#include "qiattn_tile.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Field NAME of a word, as the generated headers place it. */
#define QI_FIELD(word, NAME) (((word) >> QI_##NAME##_AT) & ((1u << QI_##NAME##_BITS) - 1))

/* Field NAME of a tile's header. None spans more than two words. */
#define QI_HEADER_FIELD(header, NAME)                                                             \
    ((((header)[QI_HEADER_##NAME##_AT / 16] |                                                     \
       (uint32_t)(header)[QI_HEADER_##NAME##_AT / 16 + 1] << 16) >> QI_HEADER_##NAME##_AT % 16) & \
     ((1u << QI_HEADER_##NAME##_BITS) - 1))

/* Whether the core would take a tile with this header. */
int qi_header_is_valid(const uint16_t header[QI_TILE_HEADER_WORDS]);

/* Answers a tile whose header is followed by `words` words at `rows`. The reply needs room for as
 * many. Gives 0, or the fault that the core would report: then discard the reply.
 * Not re-entrant. */
uint32_t qi_kernel_tile(const uint16_t header[QI_TILE_HEADER_WORDS], const uint16_t *rows,
                        uint32_t words, uint16_t *reply);

#ifdef __cplusplus
}
#endif

#endif
