/* What is behind an engine_world. */
#ifndef ENGINE_WORLD_H
#define ENGINE_WORLD_H

#include "engine/roll_call.h"
#include "zero-engine/world.h"

enum { WORLD_PIECE_BYTES = 16384 };

/* Transfers touch only these buffers, since one that timed out may still write after the host has freed its own. */
struct engine_world {
    communicator *ranks;
    call_name *answers; /* one for each rank */
    char *pieces;       /* WORLD_PIECE_BYTES for each rank */
};

/* engine_world_create on the given ranks, which it takes over even if it fails. */
engine_status world_create(const engine_world_options *options, communicator *ranks, engine_world **result);

engine_status world_check(const engine_world *world, const char *call);

#endif
