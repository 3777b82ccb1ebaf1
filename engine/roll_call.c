#include "engine/roll_call.h"

#include "internal/allocate.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

engine_status roll_call_create(communicator *ranks, job_queue *jobs, roll_call *roll)
{
    *roll = (roll_call){.ranks = ranks, .jobs = jobs};
    return ALLOCATE(roll->answers, ranks->size);
}

void roll_call_destroy(roll_call *roll)
{
    free(roll->answers);
    *roll = (roll_call){0};
}

engine_status roll_call_compare(communicator *ranks, call_name *answers)
{
    TRY(communicator_share(ranks, answers, sizeof *answers));
    for (int rank = 1; rank < ranks->size; rank++)
        if (strcmp(answers[rank].text, answers[0].text) != 0)
            return FAIL(ENGINE_ERROR_RANKS, "rank %d called %s while rank 0 called %s", rank, answers[rank].text,
                        answers[0].text);
    return ENGINE_OK;
}

static engine_status compare_job(void *context, int64_t slot)
{
    roll_call *roll = context;
    roll->answers[roll->ranks->rank] = roll->calls[slot];
    return roll_call_compare(roll->ranks, roll->answers);
}

engine_status roll_call_answer(roll_call *roll, const char *format, ...)
{
    if (roll->ranks->size == 1)
        return ENGINE_OK;
    int64_t slot = roll->count++ % CALLS_IN_FLIGHT;
    TRY(job_queue_wait(roll->jobs, roll->tickets[slot]));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(roll->calls[slot].text, sizeof roll->calls[slot].text, format, arguments);
    va_end(arguments);
    roll->tickets[slot] = job_queue_submit(roll->jobs, compare_job, roll, slot);
    return ENGINE_OK;
}
