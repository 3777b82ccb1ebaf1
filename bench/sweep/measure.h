/* Measures one setting, in an engine of its own. */
#ifndef BENCH_SWEEP_MEASURE_H
#define BENCH_SWEEP_MEASURE_H

#include "bench/sweep/bench.h"
#include "bench/sweep/results.h"

/* Collective. Fills in the row for its setting. One that the engine refuses is no failure. */
bool measure_setting(test_bench *bench, result *row);

#endif
