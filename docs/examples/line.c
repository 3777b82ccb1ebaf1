/* Fits y = 3x + 2, on one rank or under mpirun. */
#include <stdio.h>
#include <stdlib.h>
#include <zero-engine/engine.h>

static void check(engine_status status)
{
    if (status != ENGINE_OK) {
        fprintf(stderr, "%s\n", engine_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    engine_param line = {.size = sizeof line, .name = "line", .shape = {2}, .ndim = 1};
    engine_options options = {.size = sizeof options, .params = &line, .param_count = 1};
    options.config_json = "{optimizer: {type: 'AdamW', params: {lr: 0.05}}, zero_optimization: {stage: 2}}";
    engine_t *engine;
    engine_state state = {.size = sizeof state};
    check(engine_initialize(&options, &engine));
    check(engine_query(engine, &state));

    const float *weights = engine_weight(engine, 0);
    for (int step = 0; step < 1000; step++) {
        float x = (float)((step * state.world_size + state.rank) % 5) - 2; /* each rank has its own data */
        float error = weights[0] * x + weights[1] - (3 * x + 2), scale;
        check(engine_backward_begin(engine, 0, &scale));
        float *gradient = engine_gradient(engine, 0, ENGINE_OVERWRITE);
        gradient[0] = scale * 2 * error * x;
        gradient[1] = scale * 2 * error;
        check(engine_backward_end(engine, error * error, 1));
        check(engine_step(engine));
    }

    check(engine_query(engine, &state));
    if (state.rank == 0)
        printf("y = %.2f x + %.2f\n", weights[0], weights[1]);
    engine_destroy(engine);
    return state.loss < 1e-3 ? EXIT_SUCCESS : EXIT_FAILURE;
}
