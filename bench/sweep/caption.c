#include "bench/sweep/caption.h"

#include "bench/plural.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define APPEND(text, ...) snprintf((text) + strlen(text), sizeof(text) - strlen(text), __VA_ARGS__)

static void describe_size(int64_t element_count, caption *words)
{
    static const char *const suffixes[] = {"", "K", "M", "B", "T"};
    const char *const *suffix = suffixes;
    double count = (double)element_count;
    for (; count >= 999.5; suffix++)
        count /= 1000;
    APPEND(words->work, "%.3g%s parameter%s", count, *suffix, plural(element_count));
}

static void describe_work(const test_bench *bench, caption *words)
{
    const sweep_options *options = bench->options;
    if (options->model_name)
        APPEND(words->work, "%s, ", options->model_name);
    describe_size(bench->model.element_count, words);
    if (options->tensors)
        APPEND(words->work, " in %" PRId64 " tensor%s", options->tensors, plural(options->tensors));
    APPEND(words->work, ", on %d %s rank%s, with ", bench->rank_count, options->device == ENGINE_CUDA ? "GPU" : "CPU",
           plural(bench->rank_count));
    if (options->micro_batches > 1)
        APPEND(words->work, "%" PRId64 " micro-batches of ", options->micro_batches);
    APPEND(words->work, "%g s of compute", options->compute_seconds);
    if (options->device == ENGINE_CPU && options->compute_seconds > 0)
        APPEND(words->work, " (%s)", options->spins ? "spinning" : "asleep");
}

caption caption_of(const test_bench *bench, const results *found)
{
    caption words = {0};
    describe_work(bench, &words);
    APPEND(words.machine, "%s; %s kernels; %d worker%s on each rank by default", bench->host.name,
           bench->placement.instruction_set, bench->placement.worker_count, plural(bench->placement.worker_count));
    APPEND(words.shared, "%s", setting_describe(&found->rows[0].chosen, ~results_varied_axes(found)).text);
    char *overrides =
        json_object_size(bench->options->overrides) ? json_dumps(bench->options->overrides, JSON_ENSURE_ASCII) : NULL;
    if (overrides)
        APPEND(words.shared, "%s%s", *words.shared ? ", " : "", overrides);
    free(overrides);
    return words;
}
