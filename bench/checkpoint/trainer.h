/* An engine that has trained, on one rank. Any failure ends the program. */
#ifndef BENCH_CHECKPOINT_TRAINER_H
#define BENCH_CHECKPOINT_TRAINER_H

#include "models.h"

void require_engine(engine_status status);

/* Blames errno. */
void require_system(bool succeeded, const char *what);

/* In bf16, after two steps, so that all its memory is resident and holds varied bytes. */
engine_t *trainer_start(const model_shapes *model, const char *config);

#endif
