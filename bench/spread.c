#include "bench/spread.h"

#include <math.h>

/* What sorting would put at `index`. Rounds are few, and this leaves them in their order. */
static double value_at_rank(const double *values, size_t count, size_t index)
{
    double lowest = INFINITY;
    for (size_t i = 0; i < count; i++) {
        size_t not_above = 0;
        for (size_t other = 0; other < count; other++)
            not_above += values[other] <= values[i];
        if (not_above > index && values[i] < lowest)
            lowest = values[i];
    }
    return lowest;
}

spread spread_of(const double *values, size_t count)
{
    return (spread){value_at_rank(values, count, count / 4), value_at_rank(values, count, count / 2),
                    value_at_rank(values, count, 3 * count / 4)};
}
