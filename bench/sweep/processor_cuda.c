#include "bench/failure.h"
#include "bench/gpu/compute.h"
#include "bench/sweep/processor.h"

#include <stdio.h>
#include <string.h>

static bool succeeded(cudaError_t code, const char *call)
{
    return code == cudaSuccess || FAIL("%s failed: %s", call, cudaGetErrorString(code));
}

#define CUDA(call, ...) succeeded(call(__VA_ARGS__), #call)

static bool choose_gpu(processor *host)
{
    if (host->gpu == ENGINE_NO_GPU)
        return FAIL("found no GPU, or no NVIDIA driver as new as this CUDA (check nvidia-smi)");
    struct cudaDeviceProp properties;
    if (!CUDA(cudaSetDevice, host->gpu) || !CUDA(cudaGetDeviceProperties, &properties, host->gpu))
        return false;
    snprintf(host->name, sizeof host->name, "%s%s", properties.name,
             compute_is_simulated ? " (a simulation: no GPU figures)" : "");
    return true;
}

static bool finish(processor *host)
{
    return CUDA(cudaStreamSynchronize, host->stream);
}

static bool upload_gradients(processor *host, const void *pattern, size_t pattern_bytes)
{
    void *pinned;
    if (!CUDA(cudaHostAlloc, &pinned, pattern_bytes, cudaHostAllocDefault))
        return false;
    memcpy(pinned, pattern, pattern_bytes);
    bool ok = true;
    for (size_t offset = 0; ok && offset < host->gradient_bytes; offset += pattern_bytes)
        ok = CUDA(cudaMemcpyAsync, host->gradients + offset, pinned, pattern_bytes, cudaMemcpyHostToDevice,
                  host->stream);
    ok = finish(host) && ok;
    cudaFreeHost(pinned);
    return ok;
}

static bool open_gpu(processor *host, const void *pattern, size_t pattern_bytes)
{
    cudaStream_t stream;
    void *gradients;
    if (!choose_gpu(host) || !CUDA(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking))
        return false;
    host->stream = stream;
    if (!CUDA(cudaMalloc, &gradients, host->gradient_bytes))
        return false;
    host->gradients = gradients;
    return upload_gradients(host, pattern, pattern_bytes);
}

static void close_gpu(processor *host)
{
    if (!host->stream)
        return;
    cudaStreamSynchronize(host->stream);
    if (host->gradients)
        cudaFree(host->gradients);
    cudaStreamDestroy(host->stream);
}

static bool compute(processor *host, double seconds)
{
    return CUDA(compute_queue, host->stream, seconds);
}

static bool copy(processor *host, void *to, const void *from, size_t bytes)
{
    return CUDA(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDeviceToDevice, host->stream);
}

static bool device_bytes(processor *host, int64_t *bytes)
{
    (void)host;
    size_t free_bytes, total_bytes;
    if (!CUDA(cudaMemGetInfo, &free_bytes, &total_bytes))
        return false;
    *bytes = (int64_t)(total_bytes - free_bytes);
    return true;
}

const processor_calls processor_cuda = {open_gpu, close_gpu, compute, copy, finish, device_bytes};
