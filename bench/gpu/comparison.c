#include "bench/gpu/comparison.h"

#include "bench/gpu/compute.h"

#include <stdio.h>

void comparison_record(comparison *times, int round, double engine_seconds, double yardstick_seconds)
{
    if (round < 0)
        return;
    times->engine_seconds[round] = engine_seconds;
    times->yardstick_seconds[round] = yardstick_seconds;
}

static void print_side(const char *name, const double seconds[ROUNDS], double bytes)
{
    spread time = spread_of(seconds, ROUNDS);
    printf("  %-22s %9.3f ms (%.3f to %.3f)", name, 1e3 * time.median, 1e3 * time.lower_quartile,
           1e3 * time.upper_quartile);
    if (bytes > 0)
        printf(", %.1f GB/s", 1e-9 * bytes / time.median);
    putchar('\n');
}

bool comparison_report(const comparison *times, const char *engine_name, const char *yardstick_name, double bytes,
                       double aim)
{
    double ratios[ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        ratios[round] = times->yardstick_seconds[round] / times->engine_seconds[round];
    spread speed = spread_of(ratios, ROUNDS);
    bool met = speed.median >= aim;
    print_side(engine_name, times->engine_seconds, bytes);
    print_side(yardstick_name, times->yardstick_seconds, bytes);
    printf("  %-22s %9.3f    (%.3f to %.3f), aim %.2f: %s%s\n", "speed", speed.median, speed.lower_quartile,
           speed.upper_quartile, aim, met ? "met" : "MISSED", compute_is_simulated ? " (no GPU figure)" : "");
    return !met;
}
