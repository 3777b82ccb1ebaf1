/* Times a parameter in pairs of models that differ in size or in their number of tensors, turn by turn. */
#include "bench/backward.h"
#include "bench/clock.h"
#include "bench/ranks.h"
#include "bench/spread.h"
#include "bench/usage.h"

#include <stdio.h>
#include <stdlib.h>

enum { WARM_UP_ROUNDS = 2, ROUNDS = 15, SMALL_TENSORS = 10000 };

typedef struct {
    double update, step; /* seconds a parameter */
} step_cost;

static bool time_step(engine_t *engine, const model_shapes *model, int round, step_cost *cost)
{
    double start = seconds_on(CLOCK_MONOTONIC);
    TRY(backward_with_noise(engine, model, (uint32_t)round));
    double middle = seconds_on(CLOCK_MONOTONIC);
    TRY(engine_step(engine));
    double end = seconds_on(CLOCK_MONOTONIC), count = (double)model->element_count;
    *cost = (step_cost){(end - middle) / count, (end - start) / count};
    return true;
}

static bool compare(const char *title, const model_shapes *base, const model_shapes *other)
{
    engine_t *engines[2];
    TRY(start_for_noise(base, "fp32", &engines[0]));
    TRY(start_for_noise(other, "fp32", &engines[1]));
    double updates[ROUNDS], steps[ROUNDS];
    for (int round = -WARM_UP_ROUNDS; round < ROUNDS; round++) {
        step_cost usual, cost;
        if (!time_step(engines[0], base, round, &usual) || !time_step(engines[1], other, round, &cost))
            return false;
        updates[round < 0 ? 0 : round] = cost.update / usual.update;
        steps[round < 0 ? 0 : round] = cost.step / usual.step;
    }
    engine_state state = {.size = sizeof state};
    TRY(engine_query(engines[1], &state));
    spread update = spread_of(updates, ROUNDS), step = spread_of(steps, ROUNDS);
    if (state.rank == 0)
        printf("%-48s update %.2f (%.2f to %.2f)   whole step %.2f (%.2f to %.2f)\n", title, update.median,
               update.lower_quartile, update.upper_quartile, step.median, step.lower_quartile, step.upper_quartile);
    engine_destroy(engines[0]);
    engine_destroy(engines[1]);
    return true;
}

int main(int argc, char **argv)
{
    usage_check(argc, argv, 0, "bench-scaling",
                "usage: [mpirun ...] bench-scaling\nPrints ratios of the time for a parameter, as medians with "
                "quartiles. It needs 8 GiB, or 11 on two ranks.\n");
    static model_shapes small, large, gpt2, in_layers, apart;
    if (!model_of_count(50000000, &small) || !model_of_count(500000000, &large) || !model_named("gpt2", &gpt2) ||
        !model_of_equal_tensors(gpt2.element_count, SMALL_TENSORS, 14, &in_layers) ||
        !model_of_equal_tensors(gpt2.element_count, SMALL_TENSORS, SMALL_TENSORS, &apart)) {
        fputs("out of memory\n", stderr);
        return EXIT_FAILURE;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    job_ranks ranks;
    if (ranks_join(&ranks) && compare("5e8 parameters over 5e7", &small, &large) &&
        compare("10,000 tensors in 14 blocks over GPT-2's 148", &gpt2, &in_layers) &&
        compare("10,000 tensors, a block each, over GPT-2's 148", &gpt2, &apart)) {
        engine_world_destroy(ranks.world);
        return EXIT_SUCCESS;
    }
    failure_report("bench-scaling", ranks.place.rank, ranks.place.world_size);
    return EXIT_FAILURE;
}
