/* The calls of fields.h that need no other rank: between floats and the formats that this rank stores. */
#include "internal/error.h"
#include "internal/sizes.h"
#include "kernels/convert.h"
#include "zero/fields.h"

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

engine_status fields_move_weights(fields *access, field_range range, float *values, copy_direction direction)
{
    const holdings *held = access->held;
    weight_span stored = {weight_format_of(held->means.plan->settings.weight_dtype, false),
                          holdings_weight(held, fields_flat_elements(access, range).begin), NULL};
    return move_master(access, held->means.compute, stored, range.count, values, direction);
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
    int64_t scale_count = moment_scale_count(stored->format, copy->count);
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

engine_status fields_move_owned(fields *access, field_range range, float *values, copy_direction direction)
{
    const holdings *held = access->held;
    element_range elements = fields_flat_elements(access, range);
    engine_field field = range.field;
    for (const shard *state = held->shards; state < held->shards + held->site_count; state++) {
        shard_spans spans = shard_find(state, elements);
        for (const shard_span *span = spans.begin; span < spans.end; span++) {
            element_range part = range_overlap(span->elements, elements);
            update_span view = shard_view(state, span, part, held->gradient_slot);
            float *floats = values + (part.begin - elements.begin);
            bool is_narrow =
                view.moments.format != MOMENTS_FP32 && (field == ENGINE_MOMENT1 || field == ENGINE_MOMENT2);
            TRY(is_narrow ? move_narrow_moment(access, state, span, part, field == ENGINE_MOMENT2, floats, direction)
                          : move_field(access, state->setup.device, &view, field, floats, direction));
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
