#include "kernels/convert.h"

#include "kernels/lanes_scalar.h"

#include "kernels/formats.h"

/* A loop for each format, with no branch in it. */
#define FOR_FORMAT(format, loop)   \
    switch (format) {              \
    case WEIGHTS_FP32:             \
        loop(WEIGHTS_FP32);        \
        break;                     \
    case WEIGHTS_BF16_SPLIT:       \
        loop(WEIGHTS_BF16_SPLIT);  \
        break;                     \
    case WEIGHTS_FP16_MASTER:      \
        loop(WEIGHTS_FP16_MASTER); \
        break;                     \
    case WEIGHTS_BF16:             \
        loop(WEIGHTS_BF16);        \
        break;                     \
    case WEIGHTS_FP16:             \
        loop(WEIGHTS_FP16);        \
        break;                     \
    }

void convert_read_master(const weight_span *weights, int64_t count, float *floats)
{
    weight_span local = *weights;
#define READ(format)                    \
    for (int64_t i = 0; i < count; i++) \
    floats[i] = master_load(format, &local, i)
    FOR_FORMAT(local.format, READ)
}

void convert_write_master(const weight_span *weights, int64_t count, const float *floats)
{
    weight_span local = *weights;
#define WRITE(format)                   \
    for (int64_t i = 0; i < count; i++) \
    master_store(format, &local, i, floats[i])
    FOR_FORMAT(local.format, WRITE)
}

void convert_to_floats(const void *values, engine_dtype dtype, int64_t count, float *floats)
{
    convert_read_master(&(weight_span){weight_format_of(dtype, false), (void *)values, NULL}, count, floats);
}

void convert_from_floats(const float *floats, int64_t count, void *values, engine_dtype dtype)
{
    convert_write_master(&(weight_span){weight_format_of(dtype, false), values, NULL}, count, floats);
}
