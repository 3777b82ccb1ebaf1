#include "engine/agreement.h"

#include "internal/allocate.h"

#include <string.h>

engine_status description_create(rank_description *description)
{
    description->lines = text_stream_create(&description->stream) ? description->stream.file : NULL;
    return allocation_status(description->lines, "the rank's description");
}

void description_destroy(rank_description *description)
{
    text_stream_destroy(&description->stream);
    description->lines = NULL;
}

engine_status description_copy(rank_description *description, char **lines)
{
    *lines = text_stream_flush(&description->stream) ? strdup(description->stream.text) : NULL;
    return allocation_status(*lines, "the config's description");
}

void description_add_params(rank_description *description, const param_table *params)
{
    for (size_t i = 0; i < params->count; i++) {
        const engine_param *param = &params->entries[i];
        fprintf(description->lines, "params[%zu] = \"%s\", shape [", i, param->name);
        for (uint32_t axis = 0; axis < param->ndim; axis++)
            fprintf(description->lines, "%s%lld", axis ? ", " : "", (long long)param->shape[axis]);
        fprintf(description->lines, "], block %u, flags %u\n", param->block, param->flags);
    }
    fputs("no further parameter\n", description->lines);
}

static engine_status compare_lines(const char *first, const char *own, int rank)
{
    size_t line = 0, at = 0;
    for (; first[at] && first[at] == own[at]; at++)
        line = first[at] == '\n' ? at + 1 : line;
    if (first[at] == own[at])
        return ENGINE_OK;
    enum { SHOWN_BYTES = 400 };
    size_t first_length = strcspn(first + line, "\n"), own_length = strcspn(own + line, "\n");
    return FAIL(ENGINE_ERROR_RANKS, "rank %d has %.*s, while rank 0 has %.*s", rank,
                (int)(own_length < SHOWN_BYTES ? own_length : SHOWN_BYTES), own + line,
                (int)(first_length < SHOWN_BYTES ? first_length : SHOWN_BYTES), first + line);
}

static engine_status compare_with_first(const rank_description *description, char *first, size_t length,
                                        communicator *ranks)
{
    if (ranks->rank == 0)
        memcpy(first, description->stream.text, length);
    TRY(ranks->calls->broadcast(ranks, first, (int64_t)length, 0));
    return communicator_agree(ranks, compare_lines(first, description->stream.text, ranks->rank));
}

engine_status description_compare(rank_description *description, communicator *ranks)
{
    bool is_whole = text_stream_flush(&description->stream);
    size_t length = description->stream.length;
    TRY(ranks->calls->broadcast(ranks, &length, sizeof length, 0));
    char *first = is_whole ? calloc(length + 1, 1) : NULL;
    engine_status status = communicator_agree(ranks, allocation_status(first, "the ranks' descriptions"));
    if (status == ENGINE_OK && first)
        status = compare_with_first(description, first, length, ranks);
    free(first);
    return status;
}
