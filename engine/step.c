/* The calls that end a step. */
#include "engine/instance.h"
#include "internal/error.h"
#include "internal/log.h"
#include "internal/rounding.h"

#include <math.h>
#include <stdio.h>

static engine_status apply_update(engine_t *engine)
{
    const gradient_summary *summary = &engine->summary;
    double divisor = summary->divisor * optimizer_clip_divisor(summary->norm, engine->config.gradient_clipping);
    /* A delayed update still reads the factors that are about to change. */
    TRY(update_finish(&engine->update));
    engine->skips_running = 0;
    return update_start(&engine->update, optimizer_prepare(&engine->optimizer, engine->updates++, 1 / divisor));
}

static void skip_update(engine_t *engine)
{
    engine->skips_running++;
    if (engine->ranks->rank != 0)
        return;
    char reason[64] = "no rank had any samples";
    if (engine->summary.divisor > 0 && engine->config.dtype == ENGINE_FP16)
        snprintf(reason, sizeof reason, "the gradient is not finite at loss scale %g", engine->scaler.scale);
    else if (engine->summary.divisor > 0)
        snprintf(reason, sizeof reason, "the gradient is not finite");
    log_message(ENGINE_LOG_WARNING, "update %lld was skipped (%lld in a row): %s", (long long)engine->updates + 1,
                (long long)engine->skips_running, reason);
}

static engine_status check_all_were_used(const engine_t *engine)
{
    const gradient_summary *summary = &engine->summary;
    if (summary->unused_tensor < 0 || engine->config.zero.ignore_unused_parameters)
        return ENGINE_OK;
    return FAIL(ENGINE_ERROR_ORDER,
                "\"%s\" got no gradient in a backward pass of rank %d, so the step was dropped; mark it ENGINE_FROZEN, "
                "or set zero_optimization.ignore_unused_parameters to true",
                engine->params.entries[summary->unused_tensor].name, (int)summary->unused_on_rank);
}

static engine_status adapt_loss_scale(engine_t *engine)
{
    if (engine->summary.divisor == 0)
        return ENGINE_OK;
    engine->scaler = loss_scale_after_step(&engine->config.loss_scale, engine->scaler, !isfinite(engine->summary.norm));
    if (!engine->scaler.diverged)
        return ENGINE_OK;
    return FAIL(ENGINE_ERROR_DIVERGED,
                "the gradient overflows even at the minimum loss scale, %g (fp16.min_loss_scale), so the run has "
                "probably diverged; lower the learning rate, or train in bf16",
                engine->scaler.scale);
}

/* The roll call is also what keeps this rank from updating weights in common while another host still reads them. */
static engine_status end_step(engine_t *engine)
{
    TRY(roll_call_answer_with_rate(&engine->roll, "engine_step", optimizer_lr(&engine->optimizer, engine->updates)));
    TRY(instance_summarize(engine));
    engine->accumulation = (accumulation){0};
    TRY(check_all_were_used(engine));
    if (engine->summary.divisor > 0 && isfinite(engine->summary.norm))
        TRY(apply_update(engine));
    else
        skip_update(engine);
    engine->step_is_untimed = true;
    TRY(adapt_loss_scale(engine));
    return engine->flags & ENGINE_OVERLAP_UPDATE ? ENGINE_OK : instance_drain(engine);
}

engine_status engine_step(engine_t *engine)
{
    TRY(instance_check_outside_pass(engine, __func__));
    if (engine->accumulation.phase != PHASE_STEP_READY)
        return ENGINE_OK;
    if (!engine->optimizer.has_lr)
        return FAIL(ENGINE_ERROR_CONFIG,
                    "there is no learning rate; set optimizer.params.lr in the config, or call engine_set_lr");
    int hosts_rounding = rounding_to_nearest();
    engine_status status = end_step(engine);
    fesetround(hosts_rounding);
    return status;
}

engine_status engine_discard(engine_t *engine)
{
    TRY(instance_check_outside_pass(engine, __func__));
    TRY(roll_call_answer(&engine->roll, "%s", __func__));
    TRY(instance_summarize(engine));
    engine->accumulation = (accumulation){0};
    return ENGINE_OK;
}

engine_status engine_set_lr(engine_t *engine, double lr)
{
    TRY(instance_check(engine, __func__));
    if (!isfinite((float)lr) || lr < 0)
        return FAIL(ENGINE_ERROR_ARGUMENT, "%s: lr is %g; it must be finite and not negative", __func__, lr);
    return optimizer_set_lr(&engine->optimizer, lr);
}

engine_status engine_synchronize(engine_t *engine)
{
    TRY(instance_check(engine, __func__));
    /* A pass began by waiting for the weights, and its reductions may be waiting for another rank's host. */
    if (engine->accumulation.phase != PHASE_IN_PASS) {
        TRY(update_finish(&engine->update));
        TRY(instance_drain(engine));
    }
    return instance_finish_save(engine);
}
