#include "plan_json.h"

#include "choices.h"

static json_t *describe_bytes(engine_footprint bytes)
{
    return json_pack("{sI sI}", "device_bytes", (json_int_t)bytes.device, "host_bytes", (json_int_t)bytes.host);
}

static json_t *describe_purposes(const engine_memory *memory)
{
    return json_pack("{so so so so so so so so}", "weights", describe_bytes(memory->weights), "gradients",
                     describe_bytes(memory->gradients), "master", describe_bytes(memory->master), "moments",
                     describe_bytes(memory->moments), "weight_copy", describe_bytes(memory->weight_copy),
                     "block_buffers", describe_bytes(memory->block_buffers), "transfer_buffers",
                     describe_bytes(memory->transfer_buffers), "snapshot", describe_bytes(memory->snapshot));
}

static json_t *describe_plan(const planning *plan, const engine_memory *memory)
{
    const char *precision = memory->dtype == ENGINE_FP32 ? "fp32" : memory->dtype == ENGINE_BF16 ? "bf16" : "fp16";
    return json_pack("{sI si ss ss sO si sI sI sI sI so sO sO}", "parameters", (json_int_t)plan->model.element_count,
                     "ranks", plan->job.ranks, "device", plan->job.device == ENGINE_CUDA ? "cuda" : "cpu", "precision",
                     precision, "optimizer", planning_setting(plan, "optimizer.type"), "stage", memory->stage,
                     "accumulation_steps", (json_int_t)memory->accumulation_steps, "device_bytes",
                     (json_int_t)memory->device_bytes, "host_bytes", (json_int_t)memory->host_bytes, "pinned_bytes",
                     (json_int_t)memory->pinned_bytes, "purposes", describe_purposes(memory), "assumptions",
                     plan->assumptions, "warnings", plan->warnings);
}

static json_t *describe_fit(const planning *plan, const engine_memory *memory, int32_t ranks_per_machine)
{
    const planned_job *job = &plan->job;
    json_t *largest, *choices = choices_that_fit(job, &plan->model, &largest);
    return json_pack("{s{sI sI si} sb so so}", "limits", "device_bytes", (json_int_t)job->gpu_bytes, "host_bytes",
                     (json_int_t)job->host_bytes, "ranks_per_machine", ranks_per_machine ? ranks_per_machine : 1,
                     "fits", job_load(job, memory) <= 1, "settings_that_fit", choices, "largest_model", largest);
}

json_t *plan_json_create(const planning *plan, const engine_memory *memory, int32_t ranks_per_machine)
{
    json_t *report = describe_plan(plan, memory);
    job_require_memory(report);
    if (plan->job.gpu_bytes || plan->job.host_bytes)
        job_require_memory(json_object_update_new(report, describe_fit(plan, memory, ranks_per_machine)) == 0);
    return report;
}
