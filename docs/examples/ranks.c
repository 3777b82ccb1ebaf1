/* Fits y = 3x + 2 to 100 shuffled samples, with the same batches on any number of ranks. */
#include <stdio.h>
#include <stdlib.h>
#include <zero-engine/sampler.h>

enum { SAMPLES = 100, EPOCHS = 50 };

static void check(engine_status status)
{
    if (status != ENGINE_OK) {
        fprintf(stderr, "%s\n", engine_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Loss and gradient are sums, so a rank may have any number of samples, or none. */
static void train_on(engine_t *engine, const engine_batch *batch)
{
    const float *weights = engine_weight(engine, 0);
    float scale, loss = 0;
    check(engine_backward_begin(engine, batch->flags, &scale));
    float *gradient = engine_gradient(engine, 0, ENGINE_ADD);
    for (int64_t i = 0; i < batch->count; i++) {
        float x = 2 * (float)batch->indices[i] / SAMPLES - 1, error = weights[0] * x + weights[1] - (3 * x + 2);
        loss += error * error;
        gradient[0] += scale * 2 * error * x;
        gradient[1] += scale * 2 * error;
    }
    check(engine_backward_end(engine, loss, (double)batch->count));
    check(engine_step(engine));
}

int main(void)
{
    engine_world *world;
    engine_world_state place = {.size = sizeof place};
    check(engine_world_create(NULL, &world));
    check(engine_world_query(world, &place));

    engine_param line = {.size = sizeof line, .name = "line", .shape = {2}, .ndim = 1};
    engine_options options = {
        .size = sizeof options,
        .config_json = "{\"optimizer\": {\"type\": \"SGD\", \"params\": {\"lr\": 0.1}}}",
        .params = &line,
        .param_count = 1,
        .world = world,
    };
    engine_t *engine;
    check(engine_initialize(&options, &engine));

    engine_sampler_options data = {
        .size = sizeof data, .world = world, .sample_count = SAMPLES, .global_batch_size = 14, .flags = ENGINE_SHUFFLE};
    engine_sampler *sampler;
    check(engine_world_draw_seed(world, &data.seed));
    check(engine_sampler_create(&data, &sampler));

    int64_t seen = 0;
    for (int epoch = 0; epoch < EPOCHS; epoch++)
        for (engine_batch batch = {.size = sizeof batch}; !(batch.flags & ENGINE_LAST_MICRO_BATCH);) {
            check(engine_sampler_next(sampler, &batch));
            train_on(engine, &batch);
            seen += batch.count;
        }

    const float *weights = engine_weight(engine, 0);
    check(engine_world_all_reduce(world, &seen, 1, ENGINE_VALUE_INT64, ENGINE_SUM));
    if (place.is_main)
        printf("y = %.2f x + %.2f after %d epochs of %g samples\n", weights[0], weights[1], EPOCHS,
               (double)seen / EPOCHS);
    engine_sampler_destroy(sampler);
    engine_destroy(engine);
    engine_world_destroy(world);
    return EXIT_SUCCESS;
}
