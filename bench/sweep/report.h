/* The results on standard output: a table or JSON. */
#ifndef BENCH_SWEEP_REPORT_H
#define BENCH_SWEEP_REPORT_H

#include "bench/sweep/bench.h"
#include "bench/sweep/results.h"

void report_table(const test_bench *bench, const results *found);
bool report_json(const test_bench *bench, const results *found);

#endif
