/* The conditions of a sweep in words, for the table and the chart. */
#ifndef BENCH_SWEEP_CAPTION_H
#define BENCH_SWEEP_CAPTION_H

#include "bench/sweep/bench.h"
#include "bench/sweep/results.h"

typedef struct {
    char work[256]; /* the model, the ranks and the compute */
    char machine[512];
    char shared[1024]; /* what all rows have in common */
} caption;

caption caption_of(const test_bench *bench, const results *found);

#endif
