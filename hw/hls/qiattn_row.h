/* A header's checks and a row's four passes, for the processor and for HLS. Both C11 and C++. */
#ifndef QIATTN_ROW_H
#define QIATTN_ROW_H

#include "qiattn_scalars.h"

/* A pass goes over whole beats. HLS pipelines its positions; a processor unrolls each beat, and
 * gets more from its registers when each pass is a function of its own. */
#define QI_PRAGMA(text) _Pragma(#text)
#ifdef __SYNTHESIS__
#define QI_PASS static
#define QI_RARELY(condition) (condition)
#define QI_EACH_POSITION(at, words) for (uint32_t at = 0; at < (words); at++)
#define QI_PIPELINE QI_PRAGMA(HLS PIPELINE II = 1)
#else
#define QI_PASS static __attribute__((noinline))
#define QI_RARELY(condition) __builtin_expect((condition), 0)
#define QI_UNROLL(count) QI_PRAGMA(GCC unroll count)
#define QI_EACH_POSITION(at, words)                              \
    for (uintptr_t beat = 0; beat != (words); beat += QI_LANES)  \
        QI_UNROLL(QI_LANES)                                      \
        for (uintptr_t lane = 0, at = beat; lane < QI_LANES; lane++, at++)
#define QI_PIPELINE
#endif

QI_INLINE int qi_accepts(const uint16_t header[QI_TILE_HEADER_WORDS])
{
    const uint32_t rule = QI_HEADER_FIELD(header, RULE);
    return QI_HEADER_FIELD(header, MAGIC) == QI_TILE_MAGIC &&
           QI_HEADER_FIELD(header, VERSION) == QI_TILE_VERSION &&
           QI_HEADER_FIELD(header, KIND) == QI_TILE_KIND_ROWS &&
           QI_HEADER_FIELD(header, LANES) == QI_LANES && QI_HEADER_FIELD(header, ROWS) != 0 &&
           (rule == QI_RULE_NEVER || rule == QI_RULE_OPTIMAL || rule == QI_RULE_GUARDED);
}

QI_INLINE qi_settings qi_settings_of(const uint16_t header[QI_TILE_HEADER_WORDS])
{
    const qi_settings settings = {
        QI_HEADER_FIELD(header, STEPS),  QI_HEADER_FIELD(header, REVERSE),
        QI_HEADER_FIELD(header, RULE),   QI_HEADER_FIELD(header, RELATIVE),
        QI_HEADER_FIELD(header, ROOT),   QI_HEADER_FIELD(header, WEIGHT),
        QI_HEADER_FIELD(header, SPREAD), QI_HEADER_FIELD(header, LIMIT),
    };
    return settings;
}

/* The words that a row of this length takes, or 0 if the core would refuse the length. */
QI_INLINE uint32_t qi_row_words(uint32_t length)
{
    return length > QI_LONGEST_ROW ? 0 : (length + QI_LANES - 1) / QI_LANES * QI_LANES;
}

/* Leaves the logits in fixed point, and gives the largest. */
QI_PASS int32_t qi_maximum_pass(const uint16_t *row, uint32_t words, int32_t *work)
{
    int32_t maximum = QI_LOWEST;
    QI_EACH_POSITION(at, words) {
        QI_PIPELINE
        const int32_t logit = qi_to_fixed(row[at]);
        work[at] = logit;
        maximum = logit > maximum ? logit : maximum;
    }
    return maximum;
}

typedef struct {
    uint64_t energy;
    uint32_t masks, bad_logit;
} qi_totals;

/* Turns each logit into its raised u. */
QI_PASS qi_totals qi_exponential_pass(int32_t *work, uint32_t words, int32_t maximum)
{
    const int32_t widest = (1 << QI_GAP_BITS) - 1, origin = maximum - widest;
    const int32_t lowest_live = widest - (QI_MASK_GAP << QI_LOGIT_FRAC);
    qi_totals totals = {0, 0, 0};
    QI_EACH_POSITION(at, words) {
        QI_PIPELINE
        int32_t complement = work[at] - origin;
        uint32_t raised = QI_NOT_LIVE;
        if (QI_RARELY(complement < 0) && complement < lowest_live) {
            totals.masks++;
            totals.bad_logit |= complement < QI_MASKED - origin;
        } else {
            if (QI_RARELY(complement < 0))
                complement = 0;
            const uint32_t u = qi_exponential((uint32_t)complement);
            totals.energy += (uint64_t)u * u;
            raised = u << QI_RAISE;
        }
        /* One store. With one in each branch, HLS may need more ports than a block RAM has. */
        work[at] = (int32_t)raised;
    }
    return totals;
}

typedef struct {
    qi_pair sums;
    int32_t marked_count;
} qi_marks;

/* Counts masks as marked if u = 0 is. They add nothing to a sum. */
QI_PASS qi_marks qi_marking_pass(const int32_t *work, uint32_t words, uint32_t scale,
                                 uint32_t threshold)
{
    int32_t sum = 0, marked_sum = 0, marked_count = 0;
    QI_EACH_POSITION(at, words) {
        QI_PIPELINE
        const uint32_t amplitude = qi_rescale((uint32_t)work[at], scale);
        sum += qi_psi(amplitude);
        if (amplitude >= threshold) {
            marked_sum += qi_psi(amplitude);
            marked_count++;
        }
    }
    const qi_marks marks = {{sum - marked_sum, marked_sum}, marked_count};
    return marks;
}

QI_PASS void qi_output_pass(const int32_t *work, uint32_t words, uint32_t scale,
                            uint32_t threshold, qi_blend rest, qi_blend marked, uint16_t *row)
{
    QI_EACH_POSITION(at, words) {
        QI_PIPELINE
        const uint32_t raised = (uint32_t)work[at], amplitude = qi_rescale(raised, scale);
        uint16_t half;
        if (QI_RARELY(raised == QI_NOT_LIVE))
            half = 0;
        else if (QI_RARELY(amplitude >= threshold))
            half = qi_to_half(qi_probability(qi_psi(amplitude), marked));
        else
            half = qi_to_half(qi_probability(qi_psi(amplitude), rest));
        row[at] = half;
    }
}

/* The output of a row that took no step. A mask's amplitude gives 0 with no test. */
QI_PASS void qi_softmax_pass(const int32_t *work, uint32_t words, uint32_t scale, uint16_t *row)
{
    const qi_blend plain = {0, QI_SQUARE_BIAS};
    QI_EACH_POSITION(at, words) {
        QI_PIPELINE
        row[at] = qi_to_half(qi_probability(qi_psi(qi_rescale((uint32_t)work[at], scale)), plain));
    }
}

/* Replaces a row's logits with its probabilities, padded to whole beats, and gives its status.
 * `work` is scratch space for as many positions. */
QI_INLINE uint16_t qi_row(const qi_settings *settings, uint32_t length, uint16_t *row,
                          int32_t *work)
{
    const uint32_t words = qi_row_words(length);
    for (uint32_t at = length; at < words; at++)
        row[at] = QI_HALF_NEG_INF;

    const qi_totals totals = qi_exponential_pass(work, words, qi_maximum_pass(row, words, work));
    const uint32_t scale = qi_scale(totals.energy);
    const uint32_t threshold =
        qi_rescale(settings->root << QI_RAISE, settings->relative ? scale : QI_ABSOLUTE_SCALE);

    uint32_t steps = 0;
    qi_pair counts = {0, 0}, gains = {0, 0};
    /* If any position is marked, the maximum is. */
    if (settings->steps && totals.energy &&
        qi_rescale((uint32_t)QI_U_ONE << QI_RAISE, scale) >= threshold) {
        const qi_marks marks = qi_marking_pass(work, words, scale, threshold);
        const int masks_counted = qi_rescale(QI_NOT_LIVE, scale) >= threshold;
        counts.marked = marks.marked_count - (masks_counted ? (int32_t)totals.masks : 0);
        counts.rest = (int32_t)(words - totals.masks) - counts.marked;
        steps = qi_recurrence(settings, marks.sums, counts, &gains);
    }
    if (steps)
        qi_output_pass(work, words, scale, threshold,
                       qi_coefficients(settings, gains.rest, counts.rest),
                       qi_coefficients(settings, gains.marked, counts.marked), row);
    else
        qi_softmax_pass(work, words, scale, row);

    return (uint16_t)(steps << QI_STATUS_STEPS_AT | settings->reverse << QI_STATUS_REVERSE_AT |
                      totals.bad_logit << QI_STATUS_BAD_LOGIT_AT);
}

#endif
