/* Samplers for the tests, whose options need neither size nor, for a lone one, a world. */
#ifndef TESTS_ENGINE_SAMPLERS_H
#define TESTS_ENGINE_SAMPLERS_H

#include "tests/support/ranks.h"
#include "zero-engine/sampler.h"

static inline engine_sampler *sampler_on(engine_world *world, engine_sampler_options options)
{
    engine_sampler *sampler;
    options.size = sizeof options;
    options.world = world;
    assert_ok(engine_sampler_create(&options, &sampler));
    return sampler;
}

/* Deals this process whole global batches, of the size that `options` give on all ranks. */
static inline engine_sampler *sampler_alone(engine_sampler_options options)
{
    engine_world *alone;
    engine_world_options setup = {.size = sizeof setup, .flags = ENGINE_WORLD_ALONE};
    assert_ok(engine_world_create(&setup, &alone));
    options.batch_size *= ranks_size();
    engine_sampler *sampler = sampler_on(alone, options);
    engine_world_destroy(alone);
    return sampler;
}

static inline engine_batch next_batch(engine_sampler *sampler)
{
    engine_batch batch = {.size = sizeof batch};
    assert_ok(engine_sampler_next(sampler, &batch));
    return batch;
}

#endif
