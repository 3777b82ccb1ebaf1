#include "workspace.h"

#include "bench/failure.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#define GIB (1024.0 * 1024.0 * 1024.0)
#define CURE "lower train_micro_batch_size_per_gpu, --context or the model's size"

/* Linux grants more than it has, and kills the process later without a word. */
static bool check_fit(const model_shape *shape, size_t sequences, uint64_t held_bytes, int local_ranks)
{
    if (sequences > INT_MAX / shape->context)
        return FAIL("a micro-batch of %zu sequences has more tokens than BLAS can count; " CURE, sequences);

    double activation_bytes = (double)model_bytes(shape, sequences);
    double share_bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE) / local_ranks;
    if (activation_bytes + (double)held_bytes > share_bytes)
        return FAIL("activations need %.1f GiB of memory and the engine %.1f GiB, but a rank has %.1f GiB; " CURE,
                    activation_bytes / GIB, (double)held_bytes / GIB, share_bytes / GIB);
    return true;
}

bool workspace_create(const model_shape *shape, const engine_state *state, int local_ranks, workspace_t *workspace)
{
    size_t sequences = (size_t)state->micro_batch_size;
    *workspace = (workspace_t){0};
    if (!check_fit(shape, sequences, state->host_bytes, local_ranks))
        return false;

    workspace->model = model_create(shape, sequences, state->dtype);
    workspace->tokens = calloc(sequences * shape->context, sizeof *workspace->tokens);
    workspace->targets = calloc(sequences * shape->context, sizeof *workspace->targets);
    workspace->input = (model_input){.tokens = workspace->tokens, .sequences = sequences, .length = shape->context};
    workspace->weights = calloc(tensors_count(shape), sizeof *workspace->weights);
    workspace->gradients = calloc(tensors_count(shape), sizeof *workspace->gradients);
    if (!workspace->model || !workspace->tokens || !workspace->targets || !workspace->weights || !workspace->gradients)
        return FAIL("cannot allocate %.1f GiB of memory for activations; " CURE,
                    (double)model_bytes(shape, sequences) / GIB);
    return true;
}

void workspace_destroy(workspace_t *workspace)
{
    model_destroy(workspace->model);
    free(workspace->tokens);
    free(workspace->targets);
    free(workspace->weights);
    free(workspace->gradients);
}
