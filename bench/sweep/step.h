/* One timed step of a host whose passes only take time. */
#ifndef BENCH_SWEEP_STEP_H
#define BENCH_SWEEP_STEP_H

#include "bench/sweep/bench.h"

/* From the first backward pass to the end of the forward pass on the new weights, so that it holds what overlap did
 * not hide; and engine_step alone. */
bool step_run(test_bench *bench, engine_t *engine, double *step_seconds, double *update_seconds);

#endif
