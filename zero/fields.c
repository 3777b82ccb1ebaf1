#include "zero/fields.h"

#include "internal/allocate.h"
#include "internal/sizes.h"

#include <string.h>

engine_status fields_create(const holdings *held, fields *access)
{
    *access = (fields){.held = held};
    int64_t count = size_min(BOUNCE_ELEMENTS, held->means.layout->total_elements);
    TRY(ALLOCATE(access->floats, BOUNCE_ARRAYS * count));
    access->values = (char *)(access->floats + count);
    access->extra = (char *)(access->floats + 2 * count);
    return ENGINE_OK;
}

void fields_destroy(fields *access)
{
    free(access->floats);
    *access = (fields){0};
}

static field_range piece_of(field_range range, int64_t done)
{
    return (field_range){range.tensor, range.field, range.first + done, size_min(BOUNCE_ELEMENTS, range.count - done)};
}

engine_status fields_read(fields *access, field_range range, float *values)
{
    const rank_means *means = &access->held->means;
    int64_t block = means->layout->tensors[range.tensor].block;
    for (int64_t done = 0; done < range.count; done += BOUNCE_ELEMENTS)
        TRY((block < 0 ? fields_move_weights : fields_move_owned)(access, piece_of(range, done), values + done,
                                                                  COPY_TO_HOST));

    element_range elements = fields_flat_elements(access, range);
    for (int owner = 0; owner < means->ranks->size && block >= 0 && !means->plan->replicated; owner++) {
        element_range part = range_overlap(partition_slice(&means->layout->blocks[block], owner), elements);
        if (range_length(part) > 0)
            TRY(means->ranks->calls->broadcast(means->ranks, values + (part.begin - elements.begin),
                                               range_length(part) * dtype_bytes(ENGINE_FP32), owner));
    }
    return ENGINE_OK;
}

engine_status fields_write(fields *access, field_range range, const float *values)
{
    communicator *ranks = access->held->means.ranks;
    TRY(fields_await_host(access));
    for (int64_t done = 0; done < range.count; done += BOUNCE_ELEMENTS) {
        field_range piece = piece_of(range, done);
        int64_t bytes = piece.count * dtype_bytes(ENGINE_FP32);
        if (ranks->rank == 0)
            memcpy(access->floats, values + done, bytes);
        TRY(ranks->calls->broadcast(ranks, access->floats, bytes, 0));
        /* Every rank has the values, so it rounds its own copy of the weights and nothing is gathered. */
        if (range.field == ENGINE_MASTER)
            TRY(fields_move_weights(access, piece, access->floats, COPY_FROM_HOST));
        TRY(fields_move_owned(access, piece, access->floats, COPY_FROM_HOST));
    }
    return ENGINE_OK;
}
