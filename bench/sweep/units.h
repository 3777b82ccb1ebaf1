/* The unit that suits a number of bytes. */
#ifndef BENCH_SWEEP_UNITS_H
#define BENCH_SWEEP_UNITS_H

#include <stdint.h>

typedef struct {
    const char *name;
    double bytes;
} byte_unit;

static inline byte_unit byte_unit_for(int64_t largest_bytes)
{
    return largest_bytes < INT64_C(10) << 30 ? (byte_unit){"MiB", 0x1p20} : (byte_unit){"GiB", 0x1p30};
}

#endif
