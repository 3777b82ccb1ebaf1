/* zero-engine-gpt: trains a GPT-2 on a text. This file is what comes before and after the loop in train.c. */
#include "bench/failure.h"
#include "config.h"
#include "outputs.h"
#include "overrides.h"
#include "report.h"
#include "sample.h"
#include "stop_request.h"
#include "train.h"

#include <cblas.h>
#include <inttypes.h>

static const char program[] = "zero-engine-gpt";

static bool start_engine(const gpt_options *options, const model_shape *shape, engine_world *world, engine_t **engine)
{
    engine_param *params = tensors_describe(shape);
    char *config_json = config_json_create(options);
    engine_options setup = {
        .size = sizeof setup,
        .config_path = options->config_path,
        .config_json = config_json,
        .params = params,
        .param_count = tensors_count(shape),
        .dtypes = ENGINE_FP32 | ENGINE_BF16 | ENGINE_FP16,
        .flags = ENGINE_FP32_GRADIENTS | ENGINE_OVERLAP_UPDATE,
        .world = world,
    };
    bool ok = (params && config_json) || FAIL("out of memory");
    ok = ok &&
         (engine_initialize(&setup, engine) == ENGINE_OK || FAIL("%s", overrides_reword(engine_last_error()).text));
    free(config_json);
    free(params);
    return ok;
}

/* A piece at a time, so that no rank ever holds a whole tensor in fp32. */
static bool write_initial_weights(engine_t *engine, const model_shape *shape, uint64_t seed)
{
    enum { PIECE_ELEMENTS = 65536 };
    float values[PIECE_ELEMENTS];
    for (size_t tensor = 0; tensor < tensors_count(shape); tensor++) {
        size_t total = tensors_element_count(shape, tensor);
        for (size_t first = 0; first < total; first += PIECE_ELEMENTS) {
            size_t count = total - first < PIECE_ELEMENTS ? total - first : PIECE_ELEMENTS;
            tensors_initial_values(shape, tensor, seed, first, count, values);
            TRY(engine_write(engine, tensor, ENGINE_MASTER, (int64_t)first, (int64_t)count, values));
        }
    }
    return true;
}

static bool resume(training *run)
{
    const gpt_options *options = run->options;
    const void *host_state;
    size_t bytes;
    TRY(engine_load(run->engine, options->resume_path, &host_state, &bytes));
    if (!recipe_resume(options, &run->text, host_state, bytes, &run->recipe, &run->step))
        return false;
    if (run->step > options->steps)
        return FAIL("%s is at step %" PRId64 ", beyond --steps %" PRId64 ", which counts from the run's start",
                    options->resume_path, run->step, options->steps);
    return step_log_resume(&run->log, run->step);
}

static bool load_weights(training *run)
{
    if (run->options->resume_path)
        return resume(run);
    if (!run->options->init_path)
        return write_initial_weights(run->engine, &run->recipe.shape, run->recipe.seed);
    TRY(engine_import(run->engine, run->options->init_path, 0));
    return true;
}

static bool prepare_saving(training *run, const engine_state *state)
{
    if (state->rank == 0)
        run->recipe.settings = config_settings_create(run->options, state->world_size);
    return outputs_check_save_folder(run->options->save_path);
}

/* A batch is a whole step's, so that neither the ranks nor the accumulation change where an epoch ends. */
static bool start_sampler(training *run, const engine_state *state)
{
    engine_sampler_options setup = {
        .size = sizeof setup,
        .world = run->ranks.world,
        .sample_count = text_sequence_count(&run->text, run->recipe.shape.context),
        .batch_size = state->micro_batch_size * state->accumulation_steps,
        .seed = run->recipe.seed,
        .flags = ENGINE_SHUFFLE,
        .tail = ENGINE_TAIL_PAD,
    };
    TRY(engine_sampler_create(&setup, &run->sampler));
    TRY(engine_sampler_seek(run->sampler, run->recipe.position));
    return true;
}

static bool prepare(training *run)
{
    engine_state state = {.size = sizeof state};
    engine_placement placement = {.size = sizeof placement};
    TRY(engine_query(run->engine, &state));
    TRY(engine_query_placement(run->engine, &placement));
    TRY(engine_world_set_timeout(run->ranks.world, state.timeout_seconds));

    /* Left alone, OpenBLAS would start a thread on every core in every rank. */
    if (!getenv("OPENBLAS_NUM_THREADS"))
        openblas_set_num_threads(placement.worker_count);

    const model_shape *shape = &run->recipe.shape;
    if ((run->options->save_path && !prepare_saving(run, &state)) || !load_weights(run) ||
        !workspace_create(shape, &state, placement.local_size, &run->work) || !start_sampler(run, &state))
        return false;
    if (state.rank == 0) {
        report_setup(shape, &run->text, &state, &placement);
        report_origin(run->options, run->step);
    }
    report_memory(shape, &state, model_bytes(shape, run->work.input.sequences));
    return true;
}

static bool show_sample(training *run)
{
    const model_shape *shape = &run->recipe.shape;
    if (!train_borrow_weights(run->engine, (tensor_range){0, tensors_count(shape)}, run->work.weights))
        return false;
    sample_print(run->work.model, shape, run->work.weights, run->text.tokens[0], run->recipe.seed);
    return true;
}

static bool finish(training *run)
{
    bool is_main = run->ranks.place.is_main;
    const char *path = run->options->export_path;
    if (path)
        TRY(engine_export(run->engine, path, ENGINE_FP32, 0));
    if (path && is_main)
        printf("exported the weights to %s\n", path);
    /* Only the tokenizer could turn a sample of tokens into text. */
    return !is_main || !text_is_bytes(&run->text) || show_sample(run);
}

static bool run_training(const gpt_options *options, const job_ranks *ranks)
{
    training run = {.options = options, .ranks = *ranks};
    if (options->save_path && ranks->place.world_size == 1)
        stop_request_listen_alone();

    bool ok = options->tokens_path ? text_open_tokens(options->tokens_path, &run.text)
                                   : text_open(options->text_path, &run.text);
    ok = ok && recipe_choose(options, &run.text, &run.recipe);
    ok = ok && (!ranks->place.is_main || outputs_prepare(options, &run.log));
    ok = ok && start_engine(options, &run.recipe.shape, ranks->world, &run.engine);
    ok = ok && prepare(&run);
    ok = ok && train(&run);
    ok = ok && (run.step < options->steps || finish(&run));

    step_log_close(&run.log);
    /* Before engine_destroy, which would wait for ranks that have not failed. */
    if (!ok)
        failure_report(program, ranks->place.rank, ranks->place.world_size);
    engine_sampler_destroy(run.sampler);
    workspace_destroy(&run.work);
    engine_destroy(run.engine);
    recipe_destroy(&run.recipe);
    text_close(&run.text);
    return ok;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    gpt_options options;
    job_ranks ranks;
    bool ok = options_parse(argc, argv, &options);
    if (ok && options.save_path)
        stop_request_listen(); /* before the wait for the other ranks */
    ok = (ranks_join(&ranks) || options.action != ACTION_TRAIN) && ok;
    if (!ok)
        failure_report(program, ranks.place.rank, ranks.place.world_size);
    else if (options.action == ACTION_TRAIN)
        ok = run_training(&options, &ranks);
    else if (options.action == ACTION_HELP && ranks.place.is_main)
        options_print_help();
    else if (options.action == ACTION_VERSION && ranks.place.is_main)
        printf("%s %s\n", program, ZERO_ENGINE_VERSION);
    engine_world_destroy(ranks.world);
    options_destroy(&options);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
