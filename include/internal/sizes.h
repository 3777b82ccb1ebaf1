/* Arithmetic on sizes. */
#ifndef INTERNAL_SIZES_H
#define INTERNAL_SIZES_H

#include <stdint.h>

#define LENGTH_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline int64_t size_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t size_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline int64_t size_divide_up(int64_t size, int64_t unit)
{
    return (size + unit - 1) / unit;
}

static inline int64_t size_round_up(int64_t size, int64_t unit)
{
    return size_divide_up(size, unit) * unit;
}

#endif
