#include "bench/sweep/step.h"

#include "bench/clock.h"
#include "bench/failure.h"

static const double forward_share = 1.0 / 3, backward_share = 2.0 / 3;

static int64_t element_count(const engine_param *tensor)
{
    return tensor->shape[0] * tensor->shape[1];
}

/* A pass's time is spread over the blocks by their sizes. */
static bool compute(test_bench *bench, double pass_share, int64_t elements)
{
    double seconds =
        bench->options->compute_seconds * pass_share * (double)elements / (double)bench->model.element_count;
    return seconds == 0 || bench->host.calls->compute(&bench->host, seconds);
}

static bool forward(test_bench *bench, engine_t *engine)
{
    const engine_param *tensors = bench->model.params;
    for (size_t next = 0; next < bench->model.count;) {
        int64_t elements = 0;
        for (uint32_t block = tensors[next].block; next < bench->model.count && tensors[next].block == block; next++) {
            REQUIRE(engine_weight(engine, next));
            elements += element_count(&tensors[next]);
        }
        if (!compute(bench, forward_share, elements))
            return false;
    }
    return true;
}

/* The block that ends before tensor `*end`, which is then moved to its first. */
static bool backward_block(test_bench *bench, engine_t *engine, size_t element_bytes, size_t *end)
{
    const engine_param *tensors = bench->model.params;
    uint32_t block = tensors[*end - 1].block;
    int64_t elements = 0;
    TRY(engine_backward_block(engine, block));
    while (*end > 0 && tensors[*end - 1].block == block) {
        void *gradient = engine_gradient(engine, --*end, ENGINE_OVERWRITE);
        REQUIRE(gradient);
        if (!processor_write_gradient(&bench->host, gradient, element_count(&tensors[*end]) * element_bytes))
            return false;
        elements += element_count(&tensors[*end]);
    }
    return compute(bench, backward_share, elements);
}

static bool backward(test_bench *bench, engine_t *engine, engine_dtype dtype)
{
    TRY(engine_backward_begin(engine, 0, NULL));
    for (size_t end = bench->model.count; end > 0;)
        if (!backward_block(bench, engine, dtype == ENGINE_FP32 ? sizeof(float) : sizeof(uint16_t), &end))
            return false;
    TRY(engine_backward_end(engine, 0, 1));
    return true;
}

/* Returns once the norm is known. */
static bool accumulate(test_bench *bench, engine_t *engine, engine_state *state)
{
    for (;;) {
        if (!backward(bench, engine, state->dtype))
            return false;
        TRY(engine_query(engine, state));
        if (state->step_is_ready)
            return true;
        if (!forward(bench, engine))
            return false;
    }
}

bool step_run(test_bench *bench, engine_t *engine, double *step_seconds, double *update_seconds)
{
    engine_state state = {.size = sizeof state};
    TRY(engine_query(engine, &state));
    double start = seconds_on(CLOCK_MONOTONIC);
    if (!accumulate(bench, engine, &state))
        return false;
    double update_start = seconds_on(CLOCK_MONOTONIC);
    TRY(engine_step(engine));
    *update_seconds = seconds_on(CLOCK_MONOTONIC) - update_start;
    if (!forward(bench, engine) || !bench->host.calls->finish(&bench->host))
        return false;
    *step_seconds = seconds_on(CLOCK_MONOTONIC) - start;

    TRY(engine_query(engine, &state));
    return !state.step_was_skipped || FAIL("a step overflowed and was skipped, so the times would mean nothing");
}
