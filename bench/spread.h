/* The median and quartiles of a benchmark's rounds. */
#ifndef BENCH_SPREAD_H
#define BENCH_SPREAD_H

#include <stddef.h>

typedef struct {
    double lower_quartile, median, upper_quartile;
} spread;

spread spread_of(const double *values, size_t count);

#endif
