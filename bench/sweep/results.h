/* What a sweep found, and which of it is best. */
#ifndef BENCH_SWEEP_RESULTS_H
#define BENCH_SWEEP_RESULTS_H

#include "bench/spread.h"
#include "bench/sweep/setting.h"

typedef struct {
    int64_t peak, plan; /* of the fullest rank */
} memory_bytes;

typedef struct {
    setting chosen;
    char refusal[1024]; /* the engine's reason; if there is one, only the plan below is known */
    spread step_seconds, update_seconds;
    memory_bytes host, device;
    bool is_best;
} result;

typedef struct {
    result *rows;
    size_t count;
    engine_device device;
} results;

/* What the trade-off is about: the GPU's memory if there is one. */
memory_bytes results_memory(const results *found, const result *row);

/* The Pareto front: rows that no faster row matches in memory, to within 1%. */
void results_mark_best(results *found);

/* A bit for each axis on which the rows differ. */
unsigned results_varied_axes(const results *found);

size_t results_measured_count(const results *found);

#endif
