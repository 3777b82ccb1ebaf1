/* A linear regression through world, sampler and engine, against a plain loop in one process. */
#include "internal/sizes.h"
#include "tests/engine/samplers.h"
#include "tests/support/numbers.h"

#include <stdio.h>

/* Both batch sizes leave a tail of one sample, so the other ranks then have none. */
enum { SAMPLES = 97, EPOCHS = 3 };

static const double learning_rate = 0.1;

/* The tolerance is one step of the type at the weights' size, from 2 to 4. */
static const struct {
    engine_dtype dtype;
    const char *config;
    double tolerance;
} precisions[] = {
    {ENGINE_FP32, "", 1e-6},
    {ENGINE_FP16, ", \"fp16\": {\"enabled\": true, \"loss_scale\": 64}", 0x1p-9},
    {ENGINE_BF16, ", \"bf16\": {\"enabled\": true}", 0x1p-6},
};

/* Of the summed squared error. */
static void gradient_of(const engine_batch *batch, double slope, double intercept, double gradient[2])
{
    gradient[0] = gradient[1] = 0;
    for (int64_t i = 0; i < batch->count; i++) {
        uint64_t state = batch->indices[i];
        double x = 2 * random_signed(random_next(&state)), y = 2.5 * x + 3 + random_signed(random_next(&state));
        gradient[0] += 2 * (slope * x + intercept - y) * x;
        gradient[1] += 2 * (slope * x + intercept - y);
    }
}

static void train_plainly(engine_sampler *sampler, double weights[2])
{
    for (engine_batch batch; (batch = next_batch(sampler)).epoch < EPOCHS;) {
        double gradient[2];
        gradient_of(&batch, weights[0], weights[1], gradient);
        for (int i = 0; i < 2; i++)
            weights[i] -= learning_rate * gradient[i] / (double)batch.count;
    }
    engine_sampler_destroy(sampler);
}

static void train_with_engine(engine_sampler *sampler, engine_t *engine, engine_dtype dtype)
{
    const void *weights = engine_weight(engine, 0);
    for (engine_batch batch; (batch = next_batch(sampler)).epoch < EPOCHS;) {
        double gradient[2];
        float scale;
        gradient_of(&batch, element_get(weights, dtype, 0), element_get(weights, dtype, 1), gradient);
        assert_ok(engine_backward_begin(engine, batch.flags, &scale));
        void *scaled = engine_gradient(engine, 0, ENGINE_OVERWRITE);
        for (int i = 0; i < 2; i++)
            element_set(scaled, dtype, i, (float)(scale * gradient[i]));
        assert_ok(engine_backward_end(engine, 0, (double)batch.count));
        assert_ok(engine_step(engine));
    }
    engine_sampler_destroy(sampler);
}

RANK_TEST(three_shuffled_epochs_end_on_the_weights_of_a_plain_loop)
{
    int precision = iteration / 2;
    char config[256];
    snprintf(config, sizeof config,
             "{\"optimizer\": {\"type\": \"SGD\", \"params\": {\"lr\": %g}}, \"gradient_clipping\": 0, "
             "\"zero_optimization\": {\"stage\": 2}%s}",
             learning_rate, precisions[precision].config);
    engine_param line = {.size = sizeof line, .name = "line", .shape = {2}, .ndim = 1};
    engine_options options = {sizeof options,
                              .config_json = config,
                              .params = &line,
                              .param_count = 1,
                              .dtypes = precisions[precision].dtype,
                              .world = ranks_world()};
    engine_sampler_options data = {.sample_count = SAMPLES, .seed = 42, .flags = ENGINE_SHUFFLE};
    *(iteration % 2 ? &data.global_batch_size : &data.batch_size) = iteration % 2 ? 16 : 8;

    engine_t *engine;
    double expected[2] = {0};
    float weights[2];
    assert_ok(engine_initialize(&options, &engine));
    train_with_engine(sampler_on(options.world, data), engine, options.dtypes);
    train_plainly(sampler_alone(data), expected);
    assert_ok(engine_read(engine, 0, ENGINE_MASTER, 0, 2, weights));
    for (int i = 0; i < 2; i++)
        ck_assert_double_eq_tol(weights[i], expected[i], precisions[precision].tolerance);
    ck_assert(fabs(expected[0] - 2.5) < 1 && fabs(expected[1] - 3) < 1);
    engine_destroy(engine);
    engine_world_destroy(options.world);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("regression");
    tcase_add_loop_test(suite_add_case(suite, "regression"), three_shuffled_epochs_end_on_the_weights_of_a_plain_loop,
                        0, 2 * LENGTH_OF(precisions));
    return suite;
}
