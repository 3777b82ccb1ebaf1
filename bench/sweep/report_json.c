#include "bench/failure.h"
#include "bench/sweep/report.h"

static json_t *spread_create(spread seconds)
{
    return json_pack("{sf, sf, sf}", "median", seconds.median, "lower_quartile", seconds.lower_quartile,
                     "upper_quartile", seconds.upper_quartile);
}

static json_t *value_create(const setting *chosen, axis which)
{
    int64_t value = chosen->values[which];
    bool is_number = which == AXIS_STAGE || (axes[which].largest && value != AUTOMATIC);
    return is_number ? json_integer(value) : json_string(setting_word(chosen, which).text);
}

static json_t *figures_create(const result *row, bool on_gpu)
{
    return json_pack("{so, so, sf, sI, so*}", "step_seconds", spread_create(row->step_seconds), "update_seconds",
                     spread_create(row->update_seconds), "steps_per_second", 1 / row->step_seconds.median, "peak_bytes",
                     (json_int_t)row->host.peak, "peak_device_bytes", on_gpu ? json_integer(row->device.peak) : NULL);
}

static json_t *row_create(const result *row, bool on_gpu)
{
    json_t *object = json_object();
    int failed = 0;
    for (axis which = 0; which < AXIS_COUNT; which++)
        failed |= json_object_set_new(object, axes[which].name, value_create(&row->chosen, which));
    failed |= json_object_update_new(object, *row->refusal ? json_pack("{ss}", "refused", row->refusal)
                                                           : figures_create(row, on_gpu));
    if (row->host.plan)
        failed |= json_object_set_new(object, "plan_bytes", json_integer(row->host.plan));
    if (row->device.plan)
        failed |= json_object_set_new(object, "plan_device_bytes", json_integer(row->device.plan));
    failed |= json_object_set_new(object, "best", json_boolean(row->is_best));
    if (failed)
        json_decref(object);
    return failed ? NULL : object;
}

static json_t *rows_create(const results *found)
{
    json_t *rows = json_array();
    for (size_t i = 0; i < found->count; i++) {
        if (json_array_append_new(rows, row_create(&found->rows[i], found->device == ENGINE_CUDA)) != 0) {
            json_decref(rows);
            return NULL;
        }
    }
    return rows;
}

bool report_json(const test_bench *bench, const results *found)
{
    const sweep_options *options = bench->options;
    bool on_gpu = options->device == ENGINE_CUDA;
    json_t *report =
        json_pack("{ss, ss?, sI, sI, si, ss, ss, ss, si, sf, ss, sI, sI, sO, so}", "version", ZERO_ENGINE_VERSION,
                  "model", options->model_name, "parameters", (json_int_t)bench->model.element_count, "tensors",
                  (json_int_t)bench->model.count, "ranks", bench->rank_count, "device", on_gpu ? "cuda" : "cpu",
                  "processor", bench->host.name, "instruction_set", bench->placement.instruction_set, "auto_threads",
                  bench->placement.worker_count, "compute_seconds", options->compute_seconds, "compute",
                  on_gpu           ? "kernel"
                  : options->spins ? "spin"
                                   : "sleep",
                  "micro_batches", (json_int_t)options->micro_batches, "steps", (json_int_t)options->steps, "set",
                  options->overrides, "results", rows_create(found));
    if (!report)
        return FAIL("out of memory");
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(report);
    return true;
}
