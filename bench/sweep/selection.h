/* Which settings a sweep runs. */
#ifndef BENCH_SWEEP_SELECTION_H
#define BENCH_SWEEP_SELECTION_H

#include "bench/sweep/options.h"
#include "bench/sweep/results.h"

/* A row for each combination of the options' lists or, with no list, the default sweep. The caller frees the rows. */
bool selection_create(const sweep_options *options, int32_t rank_count, const engine_placement *placement,
                      results *found);

#endif
