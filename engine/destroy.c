/* An engine's end. */
#include "engine/instance.h"

#include <stdlib.h>

void instance_settle(void *owner)
{
    engine_t *engine = owner;
    saver_wait(&engine->saver);
    /* Ranks that stop inside a pass may have closed different blocks. */
    if (engine->accumulation.phase == PHASE_IN_PASS)
        gradients_close(&engine->gradients);
    engine->accumulation = (accumulation){0};
    if (update_finish(&engine->update) == ENGINE_OK)
        instance_write_timeline(engine);
}

static void release(engine_t *engine, bool has_failed, bool keeps_memory)
{
    if (!engine)
        return;
    keeps_memory |= engine->saver.ranks && engine->saver.ranks->may_write_late;
    saver_disconnect(&engine->saver);
    job_queue_destroy(engine->jobs);
    if (engine->nccl)
        engine->nccl->has_failed = has_failed;
    communicator_destroy(engine->nccl);
    /* After a failure the devices may still be busy with the state. */
    if (engine->gpu)
        engine->gpu->calls->finish(engine->gpu);
    if (engine->machine.cpu)
        engine->machine.cpu->calls->finish(engine->machine.cpu);
    if (keeps_memory)
        return;
    saver_destroy(&engine->saver);
    fields_destroy(&engine->fields);
    update_destroy(&engine->update);
    gradients_destroy(&engine->gradients);
    holdings_destroy(&engine->held);
    commons_destroy(&engine->shared);
    roll_call_destroy(&engine->roll);
    timeline_destroy(engine->times);
    device_destroy(engine->gpu);
    machine_destroy(&engine->machine);
    partition_destroy(&engine->layout);
    optimizer_destroy(&engine->optimizer);
    params_destroy(&engine->params);
    free(engine->host_state);
    free(engine->settings);
    free(engine);
}

void instance_abandon(engine_t *engine, communicator *ranks)
{
    bool keeps_memory = ranks->may_write_late;
    communicator_destroy(ranks);
    release(engine, true, keeps_memory);
}

void engine_destroy(engine_t *engine)
{
    if (!engine)
        return;
    instance_settle(engine);
    bool keeps_memory = engine->ranks->may_write_late;
    communicator_destroy(engine->ranks);
    release(engine, job_queue_drain(engine->jobs) != ENGINE_OK, keeps_memory);
}
