/* The benchmark's own use of the disk. */
#ifndef BENCH_CHECKPOINT_DISK_H
#define BENCH_CHECKPOINT_DISK_H

#include <stdbool.h>
#include <stdint.h>

/* Of all files under the folder. */
int64_t disk_bytes_in(const char *folder);

/* Removes all that is in the folder, and waits until the disk has nothing left to do. */
void disk_empty(const char *folder);

/* Writes one file from a buffer that stays in the cache, and syncs it. With `queues_early`, the disk starts while
 * the rest is still being written. */
void disk_write_bare(const char *folder, int64_t bytes, bool queues_early);

#endif
