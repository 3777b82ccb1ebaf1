/* The models that the benchmarks use. Every tensor has two dimensions, and they are in block order. */
#ifndef BENCH_UPDATE_SHAPES_H
#define BENCH_UPDATE_SHAPES_H

#include "zero-engine/engine.h"

enum { GPT2_TENSORS = 148 };

typedef struct {
    engine_param params[GPT2_TENSORS];
    char names[GPT2_TENSORS][32];
    size_t count;
    int64_t element_count;
} model_shapes;

/* GPT-2 124M, with a block for each layer. */
void shapes_of_gpt2(model_shapes *model);

/* One tensor of 2048 by 2048 in each. */
void shapes_of_equal_blocks(model_shapes *model, uint32_t block_count);

/* One tensor in each. The count is a multiple of 10,000. */
void shapes_of_ten_blocks(model_shapes *model, int64_t element_count);

#endif
