#include "bench/sweep/processor.h"

#include "bench/failure.h"
#include "bench/random.h"

#include <stdlib.h>

/* More than any cache, and little beside a model that needs more. */
enum { MOST_GRADIENT_BYTES = 256 << 20, PATTERN_BYTES = 1 << 20 };

/* Either sign, and from 2^-7 to 2 whether read as bf16, fp16 or, in pairs, fp32. So the norm is clipped. */
static uint16_t *pattern_create(int32_t rank)
{
    uint16_t *pattern = malloc(PATTERN_BYTES);
    for (size_t i = 0; pattern && i < PATTERN_BYTES / sizeof *pattern; i++)
        pattern[i] = (uint16_t)(0x3C00 | (random_derive(rank, i) & 0x83FF));
    return pattern;
}

static const processor_calls *calls_for(engine_device device)
{
#ifdef HAVE_CUDA
    if (device == ENGINE_CUDA)
        return &processor_cuda;
#endif
    return device == ENGINE_CPU ? &processor_cpu : NULL;
}

bool processor_create(engine_device device, int32_t gpu, bool spins, int64_t wanted_bytes, int32_t rank,
                      processor *host)
{
    size_t bytes = wanted_bytes < MOST_GRADIENT_BYTES ? wanted_bytes : MOST_GRADIENT_BYTES;
    *host = (processor){calls_for(device), spins, gpu,
                        .gradient_bytes = (bytes + PATTERN_BYTES - 1) / PATTERN_BYTES * PATTERN_BYTES};
    if (!host->calls)
        return FAIL("--device cuda: this build has no CUDA; build again where Meson finds nvcc");
    uint16_t *pattern = pattern_create(rank);
    bool is_open = pattern ? host->calls->open(host, pattern, PATTERN_BYTES) : FAIL("out of memory");
    free(pattern);
    return is_open;
}

void processor_destroy(processor *host)
{
    if (host->calls)
        host->calls->close(host);
}

bool processor_write_gradient(processor *host, char *gradient, size_t bytes)
{
    while (bytes > 0) {
        size_t left = host->gradient_bytes - host->next_byte, piece = bytes < left ? bytes : left;
        if (!host->calls->copy(host, gradient, host->gradients + host->next_byte, piece))
            return false;
        host->next_byte = (host->next_byte + piece) % host->gradient_bytes;
        gradient += piece;
        bytes -= piece;
    }
    return true;
}
