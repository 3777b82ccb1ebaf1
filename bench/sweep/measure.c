#include "bench/sweep/measure.h"

#include "bench/failure.h"
#include "bench/resident.h"
#include "bench/sweep/step.h"
#include "overrides.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { HOST, DEVICE, MEMORY_KINDS };

static bool read_peaks(test_bench *bench, int64_t *bytes)
{
    if (!resident_peak(&bytes[HOST]))
        return FAIL("cannot read the peak resident set from /proc/self/status: %s", strerror(errno));
    /* The driver keeps no peak, but the engine frees nothing until it is destroyed. */
    return bench->host.calls->device_bytes(&bench->host, &bytes[DEVICE]);
}

static bool read_baseline(test_bench *bench, int64_t *bytes)
{
    if (!resident_reset_peak())
        return FAIL("cannot reset the peak resident set through /proc/self/clear_refs: %s", strerror(errno));
    return read_peaks(bench, bytes);
}

static bool record_peaks(test_bench *bench, const int64_t *baseline, result *row)
{
    int64_t bytes[MEMORY_KINDS];
    if (!read_peaks(bench, bytes))
        return false;
    for (int kind = 0; kind < MEMORY_KINDS; kind++)
        bytes[kind] -= baseline[kind];
    TRY(engine_world_all_reduce(bench->world, bytes, MEMORY_KINDS, ENGINE_VALUE_INT64, ENGINE_MAX));
    row->host.peak = bytes[HOST];
    row->device.peak = bytes[DEVICE];
    return true;
}

static bool record_times(test_bench *bench, engine_t *engine, result *row)
{
    double step_seconds[MOST_STEPS], update_seconds[MOST_STEPS];
    int64_t steps = bench->options->steps;
    for (int64_t step = -WARM_UP_STEPS; step < steps; step++) {
        double seconds[2];
        if (!step_run(bench, engine, &seconds[0], &seconds[1]))
            return false;
        /* This also makes the ranks start the next step together. */
        TRY(engine_world_all_reduce(bench->world, seconds, 2, ENGINE_VALUE_DOUBLE, ENGINE_MAX));
        step_seconds[step < 0 ? 0 : step] = seconds[0];
        update_seconds[step < 0 ? 0 : step] = seconds[1];
    }
    TRY(engine_synchronize(engine));
    row->step_seconds = spread_of(step_seconds, steps);
    row->update_seconds = spread_of(update_seconds, steps);
    return true;
}

/* A config that the engine refuses has no plan either, and engine_initialize will say why. */
static void record_plan(const test_bench *bench, const engine_options *setup, result *row)
{
    engine_memory plan = {.size = sizeof plan};
    if (engine_plan(setup, bench->rank_count, &plan) != ENGINE_OK)
        return;
    row->host.plan = (int64_t)plan.host_bytes;
    row->device.plan = (int64_t)plan.device_bytes;
}

/* Where only one rank is short of memory, the others get ENGINE_ERROR_RANKS. */
static bool start_engine(test_bench *bench, const engine_options *setup, result *row, engine_t **engine)
{
    engine_status status = engine_initialize(setup, engine);
    if (status == ENGINE_OK)
        return true;
    snprintf(row->refusal, sizeof row->refusal, "%.1000s", overrides_reword(engine_last_error()).text);
    int32_t is_refused = status == ENGINE_ERROR_MEMORY || status == ENGINE_ERROR_CONFIG;
    if (is_refused || status == ENGINE_ERROR_RANKS)
        engine_world_all_reduce(bench->world, &is_refused, 1, ENGINE_VALUE_INT32, ENGINE_MAX);
    return is_refused || FAIL("%s", row->refusal);
}

bool measure_setting(test_bench *bench, result *row)
{
    engine_options setup = bench_engine_options(bench, &row->chosen, &bench->model);
    if (!setup.config_json)
        return FAIL("out of memory");
    record_plan(bench, &setup, row);

    int64_t baseline[MEMORY_KINDS];
    engine_t *engine = NULL;
    bool ok = read_baseline(bench, baseline) && start_engine(bench, &setup, row, &engine);
    if (ok && !*row->refusal)
        ok = record_times(bench, engine, row) && record_peaks(bench, baseline, row);
    free((char *)setup.config_json);
    /* After a failure it would wait for ranks that have not failed, and the process is about to end. */
    if (ok || bench->rank_count == 1)
        engine_destroy(engine);
    return ok;
}
