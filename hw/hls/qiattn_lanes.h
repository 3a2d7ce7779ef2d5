/* What is done to one position, as in qiattn.fixed.lanes. Both C11 and C++. */
#ifndef QIATTN_LANES_H
#define QIATTN_LANES_H

#include <stdint.h>

#include "qiattn_arithmetic.h"

#define QI_INLINE static inline __attribute__((always_inline))
#define QI_ONES(bits) ((1u << (bits)) - 1)

/* No finite logit is below QI_LOWEST. -inf becomes QI_MASKED; NaN and +inf become less still. */
#define QI_LOWEST (-(1 << (QI_LOGIT_BITS - 1)))
#define QI_MASKED (2 * QI_LOWEST)

/* Under one sign and exponent, a logit is a straight line in its bit pattern:
 * (bits * slope + start) >> drop. A table of the 64 lines converts with no branch. */
typedef struct {
    uint32_t slope, start, drop, unused; /* the fourth word makes indexing a shift */
} qi_line;

#define QI_IMPLICIT (1 << QI_HALF_FRAC)
#define QI_SPECIAL (QI_HALF_INF >> QI_HALF_FRAC)
/* The exponent at which binary16's last bit is the fixed-point logit's. */
#define QI_LEVEL ((QI_HALF_ONE >> QI_HALF_FRAC) + QI_HALF_FRAC - QI_LOGIT_FRAC)
#define QI_POSITIVE(value) ((value) > 0 ? (value) : 0)
#define QI_DROP(e) ((e) == 0 ? QI_HALF_FRAC : QI_POSITIVE(QI_LEVEL - (e)))
/* A logit that is not 0 is at least 1 in size. So subnormals round away from 0, normal numbers
 * too small to keep a bit are flat at 1, and the others round towards 0. */
#define QI_TINY(e) (QI_DROP(e) > QI_HALF_FRAC)
#define QI_SLOPE(sign, e) \
    ((e) == QI_SPECIAL ? -1 : QI_TINY(e) ? 0 : (sign) * (1 << QI_POSITIVE((e) - QI_LEVEL)))
#define QI_AT_ZERO(sign, e)                                       \
    ((e) == QI_SPECIAL ? QI_MASKED - ((sign) > 0)                 \
     : (e) == 0        ? ((sign) > 0) * (QI_IMPLICIT - 1)         \
     : QI_TINY(e)      ? (sign) * (1 << QI_DROP(e))               \
                       : QI_SLOPE(sign, e) * QI_IMPLICIT + ((sign) < 0) * ((1 << QI_DROP(e)) - 1))
#define QI_FIRST_BITS(sign, e) ((((sign) < 0) * (QI_SPECIAL + 1) + (e)) << QI_HALF_FRAC)
#define QI_LINE(sign, e)                                                                  \
    {(uint32_t)QI_SLOPE(sign, e),                                                         \
     (uint32_t)(QI_AT_ZERO(sign, e) - (int64_t)QI_SLOPE(sign, e) * QI_FIRST_BITS(sign, e)), \
     QI_DROP(e), 0}
#define QI_LINES_2(sign, e) QI_LINE(sign, e), QI_LINE(sign, (e) + 1)
#define QI_LINES_4(sign, e) QI_LINES_2(sign, e), QI_LINES_2(sign, (e) + 2)
#define QI_LINES_8(sign, e) QI_LINES_4(sign, e), QI_LINES_4(sign, (e) + 4)
#define QI_LINES_16(sign, e) QI_LINES_8(sign, e), QI_LINES_8(sign, (e) + 8)
#define QI_LINES(sign) QI_LINES_16(sign, 0), QI_LINES_16(sign, 16)

static const qi_line qi_lines[1 << (QI_HALF_BITS - QI_HALF_FRAC)] = {QI_LINES(1), QI_LINES(-1)};
static const uint32_t qi_exponential_bases[] = QI_EXPONENTIAL_BASES;
static const uint32_t qi_exponential_slopes[] = QI_EXPONENTIAL_SLOPES;

QI_INLINE int32_t qi_to_fixed(uint32_t bits)
{
    const qi_line line = qi_lines[bits >> QI_HALF_FRAC];
    return (int32_t)(bits * line.slope + line.start) >> line.drop;
}

/* u, from the complement of the gap below the row's maximum. */
QI_INLINE uint32_t qi_exponential(uint32_t complement)
{
    const uint32_t index = complement >> QI_EXPONENTIAL_FRACTION_BITS;
    const uint32_t fraction = complement & QI_ONES(QI_EXPONENTIAL_FRACTION_BITS);
    return ((qi_exponential_bases[index] << QI_EXPONENTIAL_FRACTION_BITS) +
            qi_exponential_slopes[index] * fraction) >> QI_EXPONENTIAL_DROP_BITS;
}

/* u is kept raised by QI_RAISE bits, which makes an amplitude the high word of one product. That
 * leaves a code free for a masked position, whose amplitude is that of u = 0. */
#define QI_RESCALE_DROP (QI_U_FRAC + QI_SCALE_FRAC - QI_MARK_FRAC)
#define QI_RAISE (32 - QI_RESCALE_DROP)
#define QI_NOT_LIVE 1u

QI_INLINE uint32_t qi_rescale(uint32_t raised, uint32_t scale)
{
    return (uint32_t)((uint64_t)raised * scale >> 32) + (QI_PSI_ROUNDING >> QI_RESCALE_DROP);
}

QI_INLINE int32_t qi_psi(uint32_t amplitude)
{
    return (int32_t)(amplitude >> (QI_MARK_FRAC - QI_PSI_FRAC));
}

QI_INLINE int64_t qi_square(int32_t value)
{
    return (int64_t)(value >> QI_SQUARE_DROP) * (value + (value & ((1 << QI_SQUARE_DROP) - 1)));
}

/* What turns an amplitude into a probability: (psi + shift)^2 + floor. */
typedef struct {
    int32_t shift;
    int64_t floor; /* in a square's units, with the bias */
} qi_blend;

/* Saturated just under 1, which rounds to 1. Bounding both ends makes that one ARM instruction. */
QI_INLINE uint32_t qi_probability(int32_t psi, qi_blend blend)
{
    const int64_t total = qi_square(psi + blend.shift) + blend.floor;
    const int32_t probability = (int32_t)(total >> (QI_SQUARE_FRAC - QI_PROB_FRAC));
    const int32_t most = (1 << QI_PROB_FRAC) - 1, capped = probability < most ? probability : most;
    return (uint32_t)QI_POSITIVE(capped);
}

/* A probability has one bit below binary16's smallest step, to round with. */
QI_INLINE uint16_t qi_to_half(uint32_t probability)
{
    const uint32_t normal = 2 * QI_IMPLICIT;
    const int drop = __builtin_clz(normal) - __builtin_clz(probability | normal);
    return (uint16_t)(((probability >> drop) + (uint32_t)drop * normal + 1) >> 1);
}

#endif
