/* The CPU kernels' loops, compiled once for each instruction set. Include a lanes_*.h first. */
#ifndef KERNELS_LOOPS_H
#define KERNELS_LOOPS_H

#include "kernels/elements.h"
#include "kernels/kernel_set.h"

enum { RUN_VECTORS = 8, RUN_ELEMENTS = RUN_VECTORS * LANE_COUNT, PREFETCH_ELEMENTS = 1024, CACHE_LINE_BYTES = 64 };

LANES_FUNCTION void prefetch_run(const void *array, int64_t element_bytes, int64_t index)
{
#pragma GCC unroll 8
    for (int64_t offset = 0; offset < RUN_ELEMENTS * element_bytes; offset += CACHE_LINE_BYTES)
        __builtin_prefetch((const char *)array + (index + PREFETCH_ELEMENTS) * element_bytes + offset);
}

LANES_FUNCTION void prefetch_update(update_variant variant, const update_span *span, int64_t index)
{
    prefetch_run(span->gradient, dtype_bytes(variant.gradient_dtype), index);
    prefetch_run(span->weights.values, variant.format == WEIGHTS_FP32 ? 4 : 2, index);
    prefetch_run(span->weights.extra, weight_extra_bytes(variant.format), index);
    prefetch_run(span->moments.cells, moment_cell_bytes(variant.moments, variant.rule), index);
    prefetch_run(span->moments.floats[0], variant.moments == MOMENTS_FP32 && rule_has_moment(variant.rule, 0) ? 4 : 0,
                 index);
    prefetch_run(span->moments.floats[1], variant.moments == MOMENTS_FP32 && rule_has_moment(variant.rule, 1) ? 4 : 0,
                 index);
}

/* A direction waits long for its root and its division, so a run of them is started before any is used. Span and
 * factors come by value, so that no store can alias them and they stay in registers. */
LANES_FUNCTION void update_unscaled(update_variant variant, update_span span, update_factors factors, int64_t begin,
                                    int64_t end)
{
    const group_scale none = {{0}};
    int64_t index = begin;
    for (; index + RUN_ELEMENTS <= end; index += RUN_ELEMENTS) {
        lanes directions[RUN_VECTORS];
#pragma GCC unroll 8
        for (int64_t i = 0; i < RUN_VECTORS; i++) {
            lanes moments[2];
            directions[i] = direction_at(variant, &span, &factors, index + i * LANE_COUNT, none, moments);
            moments_store_at(variant, &span, index + i * LANE_COUNT, none, moments);
        }
        prefetch_update(variant, &span, index);
#pragma GCC unroll 8
        for (int64_t i = 0; i < RUN_VECTORS; i++) {
            int64_t at = index + i * LANE_COUNT;
            step_at(variant, &span, &factors, at, master_load(variant.format, &span.weights, at), directions[i]);
        }
    }
    for (; index < end; index += LANE_COUNT)
        update_at(variant, &span, &factors, index, none, none);
}

/* No moment can be stored until the group's largest is known. */
LANES_FUNCTION void update_scaled(update_variant variant, update_span span, update_factors factors, int64_t begin,
                                  int64_t end)
{
    enum { GROUP_VECTORS = GROUP_ELEMENTS / LANE_COUNT };
    for (int64_t first = begin; first < end; first += GROUP_ELEMENTS) {
        int64_t count = end - first < GROUP_ELEMENTS ? (end - first) / LANE_COUNT : GROUP_VECTORS;
        lanes directions[GROUP_VECTORS], moments[GROUP_VECTORS][2];
        lane_bits largest[2] = {bits_splat(0), bits_splat(0)};
        group_scale scale = span.moments.scales[first / GROUP_ELEMENTS];
        for (int64_t i = 0; i < count; i++) {
            directions[i] = direction_at(variant, &span, &factors, first + i * LANE_COUNT, scale, moments[i]);
            largest[0] = bits_max(largest[0], moment_magnitude(0, moments[i][0]));
            largest[1] = bits_max(largest[1], moment_magnitude(1, moments[i][1]));
            if (i % RUN_VECTORS == 0)
                prefetch_update(variant, &span, first + i * LANE_COUNT);
        }
        scale = (group_scale){{moment_base(0, bits_largest(largest[0])), moment_base(1, bits_largest(largest[1]))}};
        span.moments.scales[first / GROUP_ELEMENTS] = scale;
        for (int64_t i = 0, at = first; i < count; i++, at += LANE_COUNT) {
            moments_store_at(variant, &span, at, scale, moments[i]);
            step_at(variant, &span, &factors, at, master_load(variant.format, &span.weights, at), directions[i]);
        }
    }
}

LANES_FUNCTION void update_variant_loop(update_variant variant, const update_span *span, const update_factors *factors,
                                        int64_t begin, int64_t end)
{
    if (variant.moments == MOMENTS_INT8)
        update_scaled(variant, *span, *factors, begin, end);
    else
        update_unscaled(variant, *span, *factors, begin, end);
}

#define LOOP_IF(format, gradient_dtype, moments)                                                                       \
    if (variant_equals(variant, (update_variant){RULE_ADAM, format, gradient_dtype, moments, false})) {                \
        update_variant_loop((update_variant){RULE_ADAM, format, gradient_dtype, moments, false}, span, factors, begin, \
                            end);                                                                                      \
        return;                                                                                                        \
    }

/* A function for each format of moments, since the compiler takes very long over one that holds them all. */
#define DEFINE_LOOP(name, moment_format)                                                                              \
    __attribute__((noinline)) static void name(const update_span *span, const update_factors *factors, int64_t begin, \
                                               int64_t end)                                                           \
    {                                                                                                                 \
        update_variant variant = variant_of(span, factors);                                                           \
        variant.moments = moment_format;                                                                              \
        FOR_EACH_COMMON_VARIANT(LOOP_IF, moment_format);                                                              \
        update_variant_loop(variant, span, factors, begin, end);                                                      \
    }

DEFINE_LOOP(update_fp32_moments, MOMENTS_FP32)
DEFINE_LOOP(update_bf16_moments, MOMENTS_BF16)
DEFINE_LOOP(update_int8_moments, MOMENTS_INT8)

static void update_loop(const update_span *span, const update_factors *factors, int64_t begin, int64_t end)
{
    moment_format format = span->moments.format;
    (format == MOMENTS_FP32   ? update_fp32_moments
     : format == MOMENTS_BF16 ? update_bf16_moments
                              : update_int8_moments)(span, factors, begin, end);
}

static void sum_loop(const sum_span *span, int64_t begin, int64_t end)
{
    sum_span local = *span;
    for (int64_t index = begin; index < end; index += LANE_COUNT)
        sum_at(&local, index);
}

LANES_FUNCTION double squares_of_dtype(const void *group, engine_dtype dtype)
{
    double sums[SQUARE_SUMS] = {0};
    for (int row = 0; row < GROUP_ELEMENTS; row += SQUARE_SUMS) {
#pragma GCC unroll 16
        for (int column = 0; column < SQUARE_SUMS; column += LANE_COUNT)
            lanes_add_squares(sums + column, values_load(group, dtype, row + column));
    }
    return squares_fold(sums);
}

static double group_squares(const void *group, engine_dtype dtype)
{
    if (dtype == ENGINE_FP16)
        return squares_of_dtype(group, ENGINE_FP16);
    return dtype == ENGINE_FP32 ? squares_of_dtype(group, ENGINE_FP32) : squares_of_dtype(group, ENGINE_BF16);
}

#endif
