/* The ending of a noun after a count. */
#ifndef BENCH_PLURAL_H
#define BENCH_PLURAL_H

#include <stdint.h>

static inline const char *plural(int64_t count)
{
    return count == 1 ? "" : "s";
}

#endif
