/* The calls that describe an engine. */
#include "engine/instance.h"
#include "engine/sized.h"
#include "internal/error.h"

engine_status engine_query(engine_t *engine, engine_state *state)
{
    sized_type type = SIZED_TYPE(engine_state, dtype);
    TRY(instance_check(engine, __func__));
    TRY(sized_check(type, state));
    TRY(instance_summarize(engine));
    engine_state now = {
        .rank = engine->ranks->rank,
        .world_size = engine->ranks->size,
        .dtype = engine->config.dtype,
        .stage = (int32_t)engine->config.zero.stage,
        .micro_batch_size = engine->config.micro_batch_size,
        .accumulation_steps = engine->config.accumulation_steps,
        .updates = engine->updates,
        .lr = optimizer_lr(&engine->optimizer, engine->updates),
        .loss_scale = engine->scaler.scale,
        .loss = engine->summary.loss,
        .grad_norm = engine->summary.norm,
        .step_was_skipped = engine->skips_running > 0,
        .step_is_ready = engine->accumulation.phase == PHASE_STEP_READY,
        .device_bytes = plan_device_bytes(&engine->plan),
        .host_bytes = plan_host_bytes(&engine->plan),
        .timeout_seconds = engine->config.timeout_seconds,
    };
    sized_write(type, &now, state);
    return ENGINE_OK;
}

engine_status engine_query_timings(engine_t *engine, engine_timings *timings)
{
    sized_type type = SIZED_TYPE(engine_timings, reduce);
    TRY(instance_check(engine, __func__));
    TRY(sized_check(type, timings));
    sized_write(type, &engine->timings, timings);
    return ENGINE_OK;
}

engine_status engine_query_placement(engine_t *engine, engine_placement *description)
{
    static const char *const policies[] = {
        [NUMA_POLICY_LOCAL] = "local", [NUMA_POLICY_INTERLEAVE] = "interleave", [NUMA_POLICY_OFF] = "off"};
    sized_type type = SIZED_TYPE(engine_placement, numa_policy);
    TRY(instance_check(engine, __func__));
    TRY(sized_check(type, description));
    const machine_share *machine = &engine->machine;
    engine_placement now = {
        .instruction_set = device_cpu_instruction_set(machine->cpu),
        .numa_policy = policies[engine->config.numa],
        .local_rank = machine->local_rank,
        .local_size = machine->local_size,
        .worker_count = machine->cpu->worker_count,
        .node_count = topology_node_count(machine->topology),
    };
    sized_write(type, &now, description);
    return ENGINE_OK;
}

engine_status engine_query_worker(engine_t *engine, int32_t index, engine_worker *description)
{
    sized_type type = SIZED_TYPE(engine_worker, core);
    TRY(instance_check(engine, __func__));
    TRY(sized_check(type, description));
    const device *cpu = engine->machine.cpu;
    if (index < 0 || index >= cpu->worker_count)
        return FAIL(ENGINE_ERROR_ARGUMENT, "%s: index is %d, but this rank has workers 0 to %d", __func__, index,
                    cpu->worker_count - 1);
    engine_worker now;
    const shard *state = &engine->held.shards[engine->gpu ? SITE_HOST : SITE_DEVICE];
    device_cpu_describe_worker(cpu, index, state->slices ? &state->slices[index].memory : &(device_memory){0}, &now);
    sized_write(type, &now, description);
    return ENGINE_OK;
}
