#include "zero/fields.h"

#include "internal/allocate.h"
#include "internal/sizes.h"
#include "kernels/convert.h"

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

static element_range flat_elements(const holdings *held, field_range range)
{
    int64_t begin = held->means.layout->tensors[range.tensor].elements.begin + range.first;
    return (element_range){begin, begin + range.count};
}

static engine_status move(device *where, void *on_device, void *on_host, int64_t bytes, copy_direction direction)
{
    if (bytes == 0)
        return ENGINE_OK;
    return direction == COPY_TO_HOST ? where->calls->copy(where, on_host, on_device, bytes, direction)
                                     : where->calls->copy(where, on_device, on_host, bytes, direction);
}

static engine_status move_master(fields *access, device *where, weight_span stored, int64_t count, float *floats,
                                 copy_direction direction)
{
    weight_span copy = {stored.format, access->values, access->extra};
    if (direction == COPY_FROM_HOST)
        convert_write_master(&copy, count, floats);
    int64_t value_bytes = count * dtype_bytes(access->held->means.plan->settings.weight_dtype);
    TRY(move(where, stored.values, copy.values, value_bytes, direction));
    TRY(move(where, stored.extra, copy.extra, count * weight_extra_bytes(stored.format), direction));
    if (direction == COPY_TO_HOST)
        convert_read_master(&copy, count, floats);
    return ENGINE_OK;
}

/* The weights that the host reads, with no master. */
static engine_status move_weights(fields *access, element_range elements, float *floats, copy_direction direction)
{
    const holdings *held = access->held;
    weight_span stored = {weight_format_of(held->means.plan->settings.weight_dtype, false),
                          holdings_weight(held, elements.begin), NULL};
    return move_master(access, held->means.compute, stored, range_length(elements), floats, direction);
}

static engine_status move_field(fields *access, device *where, const update_span *view, engine_field field,
                                float *floats, copy_direction direction)
{
    if (field == ENGINE_MASTER)
        return move_master(access, where, view->weights, view->count, floats, direction);
    if (field != ENGINE_REDUCED_GRADIENT)
        return move(where, view->moments.floats[field - ENGINE_MOMENT1], floats, view->count * dtype_bytes(ENGINE_FP32),
                    direction);
    TRY(move(where, view->gradient, access->values, view->count * dtype_bytes(view->gradient_dtype), direction));
    convert_to_floats(access->values, view->gradient_dtype, view->count, floats);
    return ENGINE_OK;
}

static engine_status move_cells(device *where, const moment_span *stored, const narrow_span *copy,
                                copy_direction direction)
{
    int64_t scale_count = stored->format == MOMENTS_INT8 ? size_divide_up(copy->count, GROUP_ELEMENTS) : 0;
    TRY(move(where, stored->cells, copy->moments.cells, copy->count * moment_cell_bytes(stored->format, copy->rule),
             direction));
    return move(where, stored->scales, copy->moments.scales, scale_count * (int64_t)sizeof(group_scale), direction);
}

/* Whole groups travel, since their elements share a scale, and both moments, since they share a cell. */
static engine_status move_narrow_moment(fields *access, const shard *state, const shard_span *span, element_range part,
                                        int moment, float *floats, copy_direction direction)
{
    element_range groups = {part.begin - part.begin % GROUP_ELEMENTS,
                            size_min(size_round_up(part.end, GROUP_ELEMENTS), span->elements.end)};
    for (int64_t begin = groups.begin; begin < groups.end; begin += BOUNCE_ELEMENTS) {
        element_range piece = partition_piece(groups, begin, BOUNCE_ELEMENTS), wanted = range_overlap(piece, part);
        moment_span stored = shard_view(state, span, piece, 0).moments;
        narrow_span copy = {{stored.format, .cells = access->values, .scales = (group_scale *)access->extra},
                            state->setup.plan->settings.rule,
                            range_length(piece)};
        float *values = floats + (wanted.begin - part.begin);
        TRY(move_cells(state->setup.device, &stored, &copy, COPY_TO_HOST));
        if (direction == COPY_TO_HOST) {
            convert_read_moment(&copy, moment, wanted.begin - begin, range_length(wanted), values);
        } else {
            convert_write_moment(&copy, moment, wanted.begin - begin, range_length(wanted), values);
            TRY(move_cells(state->setup.device, &stored, &copy, COPY_FROM_HOST));
        }
    }
    return ENGINE_OK;
}

/* Those of `elements` that this rank owns. */
static engine_status move_owned(fields *access, engine_field field, element_range elements, float *floats,
                                copy_direction direction)
{
    const holdings *held = access->held;
    for (const shard *state = held->shards; state < held->shards + held->site_count; state++) {
        shard_spans spans = shard_find(state, elements);
        for (const shard_span *span = spans.begin; span < spans.end; span++) {
            element_range part = range_overlap(span->elements, elements);
            update_span view = shard_view(state, span, part, held->gradient_slot);
            float *values = floats + (part.begin - elements.begin);
            bool is_narrow =
                view.moments.format != MOMENTS_FP32 && (field == ENGINE_MOMENT1 || field == ENGINE_MOMENT2);
            TRY(is_narrow ? move_narrow_moment(access, state, span, part, field == ENGINE_MOMENT2, values, direction)
                          : move_field(access, state->setup.device, &view, field, values, direction));
        }
    }
    return ENGINE_OK;
}

engine_status fields_await_host(fields *access)
{
    device *compute = access->held->means.compute;
    TRY(compute->calls->mark_host(compute, WEIGHTS_MARK));
    return compute->calls->await_host(compute, WEIGHTS_MARK);
}

engine_status fields_move_weights(fields *access, field_range range, float *values, copy_direction direction)
{
    return move_weights(access, flat_elements(access->held, range), values, direction);
}

engine_status fields_move_owned(fields *access, field_range range, float *values, copy_direction direction)
{
    return move_owned(access, range.field, flat_elements(access->held, range), values, direction);
}

engine_status fields_read(fields *access, field_range range, float *values)
{
    const rank_means *means = &access->held->means;
    element_range elements = flat_elements(access->held, range);
    int64_t block = means->layout->tensors[range.tensor].block;
    for (int64_t begin = elements.begin; begin < elements.end; begin += BOUNCE_ELEMENTS) {
        element_range piece = partition_piece(elements, begin, BOUNCE_ELEMENTS);
        float *floats = values + (begin - elements.begin);
        TRY(block < 0 ? move_weights(access, piece, floats, COPY_TO_HOST)
                      : move_owned(access, range.field, piece, floats, COPY_TO_HOST));
    }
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
    const rank_means *means = &access->held->means;
    TRY(fields_await_host(access));
    element_range elements = flat_elements(access->held, range);
    for (int64_t begin = elements.begin; begin < elements.end; begin += BOUNCE_ELEMENTS) {
        element_range piece = partition_piece(elements, begin, BOUNCE_ELEMENTS);
        int64_t bytes = range_length(piece) * dtype_bytes(ENGINE_FP32);
        if (means->ranks->rank == 0)
            memcpy(access->floats, values + (begin - elements.begin), bytes);
        TRY(means->ranks->calls->broadcast(means->ranks, access->floats, bytes, 0));
        /* Every rank has the values, so it rounds its own copy of the weights and nothing is gathered. */
        if (range.field == ENGINE_MASTER)
            TRY(move_weights(access, piece, access->floats, COPY_FROM_HOST));
        TRY(move_owned(access, range.field, piece, access->floats, COPY_FROM_HOST));
    }
    return ENGINE_OK;
}
