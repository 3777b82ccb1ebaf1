/* How a global batch is cut among the ranks. */
#ifndef ENGINE_SAMPLER_PORTION_H
#define ENGINE_SAMPLER_PORTION_H

#include "internal/sizes.h"

typedef struct {
    int64_t first, count;
    int64_t padding;
} batch_portion;

/* The last `global_padding` samples of the batch are padding. */
static inline batch_portion portion_of(int64_t global_count, int64_t global_padding, int rank, int rank_count)
{
    int64_t each = global_count / rank_count, left_over = global_count % rank_count;
    int64_t first = rank * each + size_min(rank, left_over), count = each + (rank < left_over);
    int64_t beyond_the_real = first + count - (global_count - global_padding);
    return (batch_portion){first, count, size_min(count, size_max(0, beyond_the_real))};
}

#endif
