#include "report.h"

#include "bench/clock.h"
#include "bench/plural.h"
#include "precision.h"

#include <cblas.h>
#include <inttypes.h>
#include <math.h>
#include <strings.h>

#define MIB (1024.0 * 1024.0)

typedef struct {
    char text[64];
} duration_text;

static duration_text format_duration(double seconds)
{
    duration_text duration;
    long whole = lround(seconds);
    if (whole < 3600)
        snprintf(duration.text, sizeof duration.text, "%ld:%02ld", whole / 60, whole % 60);
    else
        snprintf(duration.text, sizeof duration.text, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
    return duration;
}

static int64_t global_batch_size(const engine_state *state)
{
    return state->world_size * state->accumulation_steps * state->micro_batch_size;
}

static void report_blas(void)
{
    int threads = openblas_get_num_threads();
    printf("blas    OpenBLAS %s kernels on %d thread%s a rank\n", openblas_get_corename(), threads, plural(threads));
#ifdef __x86_64__
    /* OpenBLAS falls back to these on a processor that is newer than it is. */
    if (strcasecmp(openblas_get_corename(), "Prescott") == 0 && __builtin_cpu_supports("avx2"))
        printf("        those are slow for this processor; set OPENBLAS_CORETYPE=%s\n",
               __builtin_cpu_supports("avx512vl") ? "SkylakeX" : "Haswell");
#endif
}

void report_setup(const model_shape *shape, const text_t *text, const engine_state *state,
                  const engine_placement *placement)
{
    if (text_is_bytes(text))
        printf("text    %s, %zu bytes\n", text->name, text->size);
    else
        printf("tokens  %s, %zu ids from a vocabulary of %zu\n", text->name, text->size, text->vocabulary);
    if (shape->context == text->size - 1)
        printf("        that is short, so the context shrinks to %zu.\n", shape->context);
    printf("model   %zu parameters: layers %zu, heads %zu, width %zu, context %zu, vocabulary %zu\n",
           tensors_parameter_count(shape), shape->layers, shape->heads, shape->width, shape->context,
           shape->vocabulary);
    printf("engine  stage %d, %s, %s update on %d worker%s a rank\n", state->stage, precision_name(state->dtype),
           placement->instruction_set, placement->worker_count, plural(placement->worker_count));
    report_blas();
    printf("batch   %" PRId64 " = %d rank%s x micro-batch %" PRId64 " x accumulation %" PRId64 "\n",
           global_batch_size(state), state->world_size, plural(state->world_size), state->micro_batch_size,
           state->accumulation_steps);
}

void report_origin(const gpt_options *options, int64_t resumed_step)
{
    if (options->resume_path)
        printf("resumed %s after step %" PRId64 "\n", options->resume_path, resumed_step);
    else if (options->init_path)
        printf("weights %s\n", options->init_path);
}

void report_memory(const model_shape *shape, const engine_state *state, size_t activation_bytes)
{
    double held_bytes = (double)(state->host_bytes + state->device_bytes);
    printf("memory  rank %d: %.1f MiB in the engine (%.1f bytes a parameter), %.1f MiB of activations\n", state->rank,
           held_bytes / MIB, held_bytes / (double)tensors_parameter_count(shape), (double)activation_bytes / MIB);
}

progress_t progress_start(int64_t resumed_step, int64_t steps, const model_shape *shape, const engine_state *state)
{
    double now = seconds_on(CLOCK_MONOTONIC);
    return (progress_t){
        .resumed_step = resumed_step,
        .steps = steps,
        .step_tokens = (double)global_batch_size(state) * (double)shape->context,
        .start_seconds = now,
        .step_seconds = now,
        .line_seconds = now,
        .line_step = resumed_step,
    };
}

/* Every two seconds at first, slowing to once a minute, so that a long run does not bury its start. */
static bool line_is_due(const progress_t *progress, int64_t step, double now)
{
    double interval = fmin(fmax(2, (now - progress->start_seconds) / 20), 60);
    return step == progress->resumed_step + 1 || step == progress->steps || now - progress->line_seconds >= interval;
}

static void print_line(progress_t *progress, int64_t step, double now)
{
    double line_steps = (double)(step - progress->line_step);
    double seconds_left =
        (now - progress->start_seconds) / (double)(step - progress->resumed_step) * (double)(progress->steps - step);
    int digits = snprintf(NULL, 0, "%" PRId64, progress->steps);
    printf("step %*" PRId64 "/%" PRId64 "  loss %.4f  %6.0f tokens/s  %s left\n", digits, step, progress->steps,
           progress->loss_sum / line_steps, line_steps * progress->step_tokens / (now - progress->line_seconds),
           format_duration(seconds_left).text);
    progress->line_seconds = now;
    progress->line_step = step;
    progress->loss_sum = 0;
}

step_record progress_step(progress_t *progress, int64_t step, double lr, const engine_state *state)
{
    double now = seconds_on(CLOCK_MONOTONIC);
    step_record record = {
        .step = step,
        .loss = state->loss,
        .lr = lr,
        .grad_norm = state->grad_norm,
        .tokens_per_second = progress->step_tokens / (now - progress->step_seconds),
    };
    progress->step_seconds = now;
    progress->loss_sum += state->loss;
    progress->skipped_steps += state->step_was_skipped;
    if (state->rank == 0 && line_is_due(progress, step, now))
        print_line(progress, step, now);
    return record;
}

void progress_finish(const progress_t *progress, int64_t step, const char *save_path)
{
    int64_t steps = step - progress->resumed_step;
    double seconds = progress->step_seconds - progress->start_seconds;
    if (steps == 0) {
        printf("no step is left; raise --steps to go on\n");
        return;
    }
    printf("trained %" PRId64 " step%s in %s, at %.0f tokens/s\n", steps, plural(steps), format_duration(seconds).text,
           (double)steps * progress->step_tokens / seconds);
    if (progress->skipped_steps)
        printf("skipped %" PRId64
               " of them, whose gradients were not finite; if that goes on, lower the learning rate\n",
               progress->skipped_steps);
    if (save_path)
        printf("saved   step %" PRId64 " in %s\n", step, save_path);
    if (step < progress->steps)
        printf("stopped on a signal; the same command with --resume goes on\n");
}
