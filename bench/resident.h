/* The system's record of this process's peak resident set, which counts shared and mapped pages too. A call that fails
 * leaves the reason in errno. */
#ifndef BENCH_RESIDENT_H
#define BENCH_RESIDENT_H

#include <stdbool.h>
#include <stdint.h>

/* Starts the record anew, from what is resident now. */
bool resident_reset_peak(void);
bool resident_peak(int64_t *bytes);

#endif
