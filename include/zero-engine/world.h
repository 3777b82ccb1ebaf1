/* The ranks of a job, for what a host's ranks must settle among themselves, with no MPI of its own.
 *
 *   engine_world_create(NULL, &world);
 *   int32_t must_stop = this_rank_was_told_to;
 *   engine_world_all_reduce(world, &must_stop, 1, ENGINE_VALUE_INT32, ENGINE_MAX);
 *
 * Errors, structs that start with `size`, and "collective" are as in engine.h. One thread at a time may use a world.
 * A world has its own communicator, so its calls may come between any of an engine's.
 */
#ifndef ZERO_ENGINE_WORLD_H
#define ZERO_ENGINE_WORLD_H

#include "engine.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    size_t size;
    double timeout_seconds; /* how long a call waits for the other ranks (0: 1800) */
} engine_world_options;

/* Collective. The ranks that engine_initialize would find: the launcher's, or else rank 0 of 1, for which MPI is not
 * started. options may be NULL. Each call gives a world of its own. */
engine_status engine_world_create(const engine_world_options *options, engine_world **world);

/* Collective, but returns even after another rank has failed. */
void engine_world_destroy(engine_world *world);

typedef struct {
    size_t size;
    int32_t rank, world_size;
} engine_world_state;

/* Needs no call on another rank. */
engine_status engine_world_query(engine_world *world, engine_world_state *state);

typedef enum { ENGINE_VALUE_INT32, ENGINE_VALUE_INT64, ENGINE_VALUE_FLOAT, ENGINE_VALUE_DOUBLE } engine_value_type;
typedef enum { ENGINE_SUM, ENGINE_MIN, ENGINE_MAX } engine_reduction;

/* Collective. Replaces each of `count` values in host memory with its reduction over the ranks, taken in rank order
 * and in the values' type, so that all ranks get the same bits. Integer sums wrap around, and a NaN on any rank gives
 * NaN. Ranks that differ in count, type or reduction all get ENGINE_ERROR_RANKS, and keep their values. Every rank
 * receives every other's values, so this is for flags and metrics, not for tensors. */
engine_status engine_world_all_reduce(engine_world *world, void *values, int64_t count, engine_value_type type,
                                      engine_reduction reduction);

#ifdef __cplusplus
}
#endif
#endif
