/* The engine's times and a yardstick's, taken turn by turn, and what they say about an aim. */
#ifndef BENCH_GPU_COMPARISON_H
#define BENCH_GPU_COMPARISON_H

#include "bench/spread.h"

#include <stdbool.h>

/* Rounds count from -WARM_UP_ROUNDS, and those below 0 are dropped. */
enum { WARM_UP_ROUNDS = 2, ROUNDS = 15 };

typedef struct {
    double engine_seconds[ROUNDS], yardstick_seconds[ROUNDS];
} comparison;

void comparison_record(comparison *times, int round, double engine_seconds, double yardstick_seconds);

/* Prints both sides, with their rates unless `bytes` is 0, and the verdict. Returns whether the aim was missed. */
bool comparison_report(const comparison *times, const char *engine_name, const char *yardstick_name, double bytes,
                       double aim);

#endif
