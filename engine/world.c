/* A world's beginning and end. */
#include "engine/world.h"

#include "engine/sized.h"
#include "internal/allocate.h"

#include <stdio.h>

enum { DEFAULT_TIMEOUT_SECONDS = 1800 };

static engine_status apply_options(const engine_world_options *hosts, communicator *ranks)
{
    engine_world_options options = {0};
    ranks->timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
    ranks->timeout_setting = "engine_world_options.timeout_seconds";
    if (hosts)
        TRY(sized_read(SIZED_TYPE(engine_world_options, timeout_seconds), hosts, &options));
    if (options.timeout_seconds > 0)
        ranks->timeout_seconds = options.timeout_seconds;
    else if (options.timeout_seconds != 0)
        return FAIL(ENGINE_ERROR_ARGUMENT, "%s is %g; it must be above 0, or 0 for the default", ranks->timeout_setting,
                    options.timeout_seconds);
    return ENGINE_OK;
}

static engine_status prepare(const engine_world_options *options, communicator *ranks, engine_world **world)
{
    TRY(apply_options(options, ranks));
    TRY(ALLOCATE(*world, 1));
    TRY(ALLOCATE((*world)->answers, ranks->size));
    return ALLOCATE((*world)->pieces, (size_t)ranks->size * WORLD_PIECE_BYTES);
}

static void release(engine_world *world, communicator *ranks, bool keeps_memory)
{
    communicator_destroy(ranks);
    if (!world || keeps_memory)
        return;
    free(world->pieces);
    free(world->answers);
    free(world);
}

engine_status world_create(const engine_world_options *options, communicator *ranks, engine_world **result)
{
    engine_world *world = NULL;
    engine_status prepared = prepare(options, ranks, &world), agreed = communicator_agree(ranks, prepared);
    engine_status status = prepared != ENGINE_OK ? prepared : agreed;
    if (status != ENGINE_OK) {
        char cause[ERROR_MESSAGE_BYTES];
        snprintf(cause, sizeof cause, "%s", engine_last_error());
        release(world, ranks, false);
        return FAIL(status, "%s", cause);
    }
    world->ranks = ranks;
    *result = world;
    return ENGINE_OK;
}

engine_status engine_world_create(const engine_world_options *options, engine_world **world)
{
    if (!world)
        return FAIL(ENGINE_ERROR_ARGUMENT, "%s: the place for the world is NULL", __func__);
    *world = NULL;
    communicator *ranks = NULL;
    engine_status status = communicator_create(&ranks);
    if (status == ENGINE_OK)
        return world_create(options, ranks, world);
    communicator_destroy(ranks);
    return status;
}

void engine_world_destroy(engine_world *world)
{
    if (world)
        release(world, world->ranks, world->ranks->may_write_late);
}

engine_status world_check(const engine_world *world, const char *call)
{
    return world ? ENGINE_OK : FAIL(ENGINE_ERROR_ARGUMENT, "%s: the world is NULL", call);
}

engine_status engine_world_query(engine_world *world, engine_world_state *state)
{
    sized_type type = SIZED_TYPE(engine_world_state, world_size);
    TRY(world_check(world, __func__));
    TRY(sized_check(type, state));
    sized_write(type, &(engine_world_state){.rank = world->ranks->rank, .world_size = world->ranks->size}, state);
    return ENGINE_OK;
}
