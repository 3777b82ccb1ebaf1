/* How far the resident memory rises during a save and a load, as the system sees it. */
#ifndef BENCH_CHECKPOINT_PEAK_MEMORY_H
#define BENCH_CHECKPOINT_PEAK_MEMORY_H

#include <stdint.h>

/* Starts the system's record of the peak anew, and returns the resident bytes. */
int64_t peak_memory_reset(void);
int64_t peak_memory_bytes(void);

typedef struct {
    int64_t save_bytes, load_bytes;
} extra_peaks;

/* Above what is resident between steps. Leaves a checkpoint in `folder`. */
extra_peaks peak_memory_of_files(int64_t element_count, const char *config, const char *folder);

#endif
