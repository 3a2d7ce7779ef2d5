/* What is worked out once for each row, as in qiattn.fixed.scalars. Both C11 and C++. */
#ifndef QIATTN_SCALARS_H
#define QIATTN_SCALARS_H

#include "qiattn_kernel.h"
#include "qiattn_lanes.h"

/* The header's fields of the same names. */
typedef struct {
    uint32_t steps, reverse, rule, relative, root, weight, spread, limit;
} qi_settings;

/* A quantity for the unmarked positions, and for the marked ones. */
typedef struct {
    int32_t rest, marked;
} qi_pair;

static const uint32_t qi_inverse_root_bases[] = QI_INVERSE_ROOT_BASES;
static const uint16_t qi_inverse_root_slopes[] = QI_INVERSE_ROOT_SLOPES;

/* 1 / sqrt(energy) */
QI_INLINE uint32_t qi_scale(uint64_t energy)
{
    const uint32_t whole = (uint32_t)(energy >> 2 * QI_U_FRAC);
    const int halvings = (32 - __builtin_clz(2 * whole + 1)) / 2;
    const int drop = 2 * QI_U_FRAC - QI_ENERGY_MANTISSA_BITS + 2 * halvings;
    const uint32_t complement = QI_ONES(QI_INVERSE_ROOT_ARGUMENT_BITS) - (uint32_t)(energy >> drop);
    const uint32_t index = complement >> QI_INVERSE_ROOT_FRACTION_BITS;
    const uint32_t fraction = complement & QI_ONES(QI_INVERSE_ROOT_FRACTION_BITS);
    const uint64_t base = qi_inverse_root_bases[index];
    const uint64_t line =
        (base << QI_INVERSE_ROOT_FRACTION_BITS) + qi_inverse_root_slopes[index] * fraction;
    return (uint32_t)(line >> QI_INVERSE_ROOT_DROP_BITS) >> halvings;
}

/* k / n, as two digits of a long division: 64-bit division is slow without an instruction. */
QI_INLINE int32_t qi_share(qi_pair counts)
{
    const int high_bits = QI_SHARE_FRAC / 2, low_bits = QI_SHARE_FRAC - high_bits;
    const uint32_t all = (uint32_t)(counts.rest + counts.marked);
    const uint32_t dividend = (uint32_t)counts.marked << high_bits, high = dividend / all;
    return (int32_t)((high << low_bits) + ((dividend - high * all) << low_bits) / all);
}

/* Runs the steps on the sums of a row with a marked position. Gives the steps taken, and leaves
 * what each sum gained by them. */
QI_INLINE uint32_t qi_recurrence(const qi_settings *settings, qi_pair sums, qi_pair counts,
                                 qi_pair *gains)
{
    const int32_t share = qi_share(counts);
    const int64_t budget = (int64_t)counts.marked * (settings->limit + 1);
    int32_t rest = settings->reverse ? ~sums.rest : sums.rest, marked = sums.marked;
    uint32_t taken = 0;

    for (uint32_t step = 1; step <= settings->steps; step++) {
        const int32_t lead = rest - marked;
        const int64_t turn = (int64_t)lead * share + (1 << (QI_SHARE_FRAC - 2));
        marked += (int32_t)(turn >> (QI_SHARE_FRAC - 1));
        rest = lead - marked;
        if (settings->rule == QI_RULE_OPTIMAL && lead <= 0)
            break;
        if (settings->rule == QI_RULE_GUARDED) {
            if (step % 2) {
                if (rest <= 0)
                    break;
                continue;
            }
            const int64_t moved =
                (int64_t)(marked - sums.marked) * ((marked + sums.marked) >> QI_BUDGET_DROP);
            if (moved >> QI_MASS_DROP >= budget)
                break;
        }
        gains->rest = ((step + settings->reverse) % 2 ? ~rest : rest) - sums.rest;
        gains->marked = marked - sums.marked;
        taken = step;
    }
    return taken;
}

QI_INLINE int32_t qi_weighted(int32_t offset, uint32_t factor)
{
    const int64_t product = (int64_t)offset * (int32_t)factor;
    return (int32_t)((product + (1 << (QI_WEIGHTED_DROP - 1))) >> QI_WEIGHTED_DROP);
}

/* The blend for `count` positions whose sum gained `gain`. */
QI_INLINE qi_blend qi_coefficients(const qi_settings *settings, int32_t gain, int32_t count)
{
    const int32_t dividend = gain * (1 << (QI_OFFSET_FRAC - QI_PSI_FRAC));
    /* Rounds down on both sides of 0, with one unsigned division. */
    const int32_t sign = dividend < 0 ? -1 : 0;
    const int32_t offset =
        count ? (int32_t)((uint32_t)(dividend ^ sign) / (uint32_t)count) ^ sign : 0;
    const int64_t square = qi_square(qi_weighted(offset, settings->spread));
    const int64_t floor = (square + (1 << (QI_FLOOR_DROP - 1))) >> QI_FLOOR_DROP;
    const qi_blend blend = {qi_weighted(offset, settings->weight),
                            floor * (1 << QI_FLOOR_DROP) + QI_SQUARE_BIAS};
    return blend;
}

#endif
