/* At start-up each rank describes what it was given, a fact to a line, and the ranks compare. */
#ifndef ENGINE_AGREEMENT_H
#define ENGINE_AGREEMENT_H

#include "engine/params.h"
#include "engine/text_stream.h"
#include "zero/communicator.h"

#include <stdio.h>

typedef struct {
    FILE *lines;
    text_stream stream; /* behind `lines` */
} rank_description;

engine_status description_create(rank_description *description);
void description_destroy(rank_description *description);

/* The lines so far, to be freed. */
engine_status description_copy(rank_description *description, char **lines);

void description_add_params(rank_description *description, const param_table *params);

/* Collective. Fails on every rank, with the first line in which one differs from rank 0. */
engine_status description_compare(rank_description *description, communicator *ranks);

#endif
