#include "tests/support/recorder.h"

#include "internal/clock.h"
#include "internal/error.h"

static engine_status record_start(call_record *record)
{
    int number = ++record->started;
    while (record->hold_at == number)
        clock_sleep(1e-3);
    return record->fail_at == number ? FAIL(ENGINE_ERROR_RANKS, "the link is down") : ENGINE_OK;
}

static engine_status record_scatter(communicator *self, rank_pieces pieces, char *received)
{
    recorder *log = (recorder *)self;
    TRY(record_start(&log->scatters));
    TRY(log->inner->calls->scatter(log->inner, pieces, received));
    log->scatters.finished++;
    return ENGINE_OK;
}

static engine_status record_all_gather(communicator *self, rank_pieces pieces)
{
    recorder *log = (recorder *)self;
    TRY(record_start(&log->gathers));
    TRY(log->inner->calls->all_gather(log->inner, pieces));
    log->gathers.finished++;
    return ENGINE_OK;
}

static engine_status pass_broadcast(communicator *self, void *memory, int64_t bytes, int root)
{
    communicator *inner = ((recorder *)self)->inner;
    return inner->calls->broadcast(inner, memory, bytes, root);
}

static engine_status pass_minimum(communicator *self, int64_t *value)
{
    communicator *inner = ((recorder *)self)->inner;
    return inner->calls->minimum(inner, value);
}

static engine_status pass_duplicate(communicator *self, communicator **copy)
{
    communicator *inner = ((recorder *)self)->inner;
    return inner->calls->duplicate(inner, copy);
}

static void destroy_inner(communicator *self)
{
    communicator_destroy(((recorder *)self)->inner);
}

communicator *recorder_start(recorder *log, communicator *inner)
{
    static const communicator_calls calls = {
        record_scatter, record_all_gather, pass_broadcast, pass_minimum, destroy_inner, pass_duplicate, NULL};
    *log = (recorder){.base = *inner, .inner = inner};
    log->base.calls = &calls;
    return &log->base;
}

void recorder_reset(recorder *log)
{
    log->scatters = log->gathers = (call_record){0};
}

bool recorder_await(const atomic_int *counter, int count)
{
    for (double deadline = clock_seconds() + 60; *counter < count && clock_seconds() < deadline;)
        clock_sleep(1e-3);
    return *counter >= count;
}
