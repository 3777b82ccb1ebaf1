/* A backward pass for the benchmarks that have no model. */
#ifndef BENCH_BACKWARD_H
#define BENCH_BACKWARD_H

#include "models.h"

/* Stage 2, bf16, offload, and AdamW with clipping. `moments` is a value of zero_engine.moments. */
engine_status start_for_noise(const model_shapes *model, const char *moments, engine_t **engine);

/* Writes bf16 gradients in host memory. Returns once the norm is known, so that the step is the update alone. */
engine_status backward_with_noise(engine_t *engine, const model_shapes *model, uint32_t seed);

#endif
