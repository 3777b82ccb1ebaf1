#include "bench/checkpoint/trainer.h"

#include "bench/backward.h"

#include <stdio.h>
#include <stdlib.h>

void require_engine(engine_status status)
{
    if (status == ENGINE_OK)
        return;
    fprintf(stderr, "%s\n", engine_last_error());
    exit(EXIT_FAILURE);
}

void require_system(bool succeeded, const char *what)
{
    if (succeeded)
        return;
    perror(what);
    exit(EXIT_FAILURE);
}

engine_t *trainer_start(const model_shapes *model, const char *config)
{
    engine_options options = {sizeof options, .config_json = config, .params = model->params,
                              .param_count = model->count, .dtypes = ENGINE_BF16};
    engine_t *engine;
    require_engine(engine_initialize(&options, &engine));
    engine_state state = {.size = sizeof state};
    require_engine(engine_query(engine, &state));
    if (state.world_size != 1) {
        fputs("run this on one rank\n", stderr);
        exit(EXIT_FAILURE);
    }
    for (uint32_t step = 0; step < 2; step++) {
        require_engine(backward_with_noise(engine, model, step));
        require_engine(engine_step(engine));
    }
    require_engine(engine_synchronize(engine));
    return engine;
}
