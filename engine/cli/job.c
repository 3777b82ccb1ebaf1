#include "job.h"

#include "overrides.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

void job_require_memory(bool has_it)
{
    if (has_it)
        return;
    fputs("zero-engine: out of memory\n", stderr);
    exit(EXIT_FAILURE);
}

char *job_config_json(const planned_job *job, const job_changes *changes)
{
    json_t *overrides = json_deep_copy(job->overrides);
    const char *problem;
    for (size_t i = 0; i < changes->count; i++)
        job_require_memory(overrides_apply(overrides, changes->items[i], &problem));
    char *text = json_dumps(overrides, 0);
    job_require_memory(text);
    json_decref(overrides);
    return text;
}

engine_status job_plan(const planned_job *job, const job_changes *changes, const model_shapes *model,
                       engine_memory *memory)
{
    char *config_json = job_config_json(job, changes);
    engine_options options = {
        .size = sizeof options,
        .config_path = job->config_path,
        .config_json = config_json,
        .params = model->params,
        .param_count = model->count,
        .dtypes = ENGINE_FP32 | ENGINE_BF16 | ENGINE_FP16,
        .flags = job->flags,
        .device = job->device,
    };
    *memory = (engine_memory){.size = sizeof *memory};
    engine_status status = engine_plan(&options, job->ranks, memory);
    job_require_memory(status != ENGINE_ERROR_MEMORY);
    free(config_json);
    return status;
}

static double share_of(uint64_t bytes, int64_t limit)
{
    return limit ? (double)bytes / (double)limit : 0;
}

double job_load(const planned_job *job, const engine_memory *memory)
{
    return fmax(share_of(memory->device_bytes, job->gpu_bytes), share_of(memory->host_bytes_to_start, job->host_bytes));
}

static bool count_fits(const planned_job *job, const job_changes *changes, int64_t element_count)
{
    if (element_count > MODEL_MAX_ELEMENTS)
        return false;
    model_shapes model;
    job_require_memory(model_of_count(element_count, &model));
    engine_memory memory;
    bool fits = job_plan(job, changes, &model, &memory) == ENGINE_OK && job_load(job, &memory) <= 1;
    model_destroy(&model);
    return fits;
}

/* What the third digit of a count stands for. */
static int64_t last_digit_of(int64_t count)
{
    int64_t unit = 1;
    while (count / unit >= 1000)
        unit *= 10;
    return unit;
}

int64_t job_largest_model(const planned_job *job, const job_changes *changes, int64_t least)
{
    if (!count_fits(job, changes, least))
        return 0;
    /* Strides grow while the model fits, and then shrink to one unit of the last digit. */
    int64_t count = least;
    bool grows = true;
    for (int64_t stride = 1; stride > 0;) {
        int64_t next = count + stride * last_digit_of(count);
        next -= next % last_digit_of(next);
        bool fits = count_fits(job, changes, next);
        count = fits ? next : count;
        grows &= fits;
        if (grows && stride < 1 << 14)
            stride *= 2;
        else if (!fits)
            stride /= 2;
    }
    return count;
}
