/* Trains a residual MLP on cuBLAS in bf16, on one GPU or under mpirun. Each layer is one block of the engine:
 *
 *   hidden = tanh(x);  x += hidden * weight^T
 *
 * Matrices are row-major. Activations have a row for each sample, and a weight has a row for each output. */
#include <chrono>
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <err.h>
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string>
#include <vector>
#include <zero-engine/world.h>

typedef __nv_bfloat16 bf16;

/* ---- Any failure ends the program ---- */

static void require(bool holds, const char *what, const char *why)
{
    if (!holds)
        errx(EXIT_FAILURE, "%s: %s", what, why);
}

static void check(engine_status status, const char *what)
{
    require(status == ENGINE_OK, what, engine_last_error());
}

static void check(cudaError_t status, const char *what)
{
    require(status == cudaSuccess, what, cudaGetErrorString(status));
}

static void check(cublasStatus_t status, const char *what)
{
    require(status == CUBLAS_STATUS_SUCCESS, what, cublasGetStatusString(status));
}

#define CHECK(call, ...) check(call(__VA_ARGS__), #call)

/* ---- Flags ---- */

struct settings {
    int width = 2048, layers = 8, batch = 1024, steps = 100;
    int offload = 0, overlap = 0, delayed = 0; /* as in docs/offload.md */
};

static const char usage[] =
    "usage: mlp [--width N] [--layers N] [--batch N] [--steps N] [--offload] [--overlap] [--delayed]\n"
    "The defaults are 8 layers of width 2048, 1024 samples a rank and 100 steps.\n";

static settings read_flags(int argc, char **argv)
{
    settings run;
    const option flags[] = {{"width", required_argument},
                            {"layers", required_argument},
                            {"batch", required_argument},
                            {"steps", required_argument},
                            {"offload", no_argument, &run.offload, 1},
                            {"overlap", no_argument, &run.overlap, 1},
                            {"delayed", no_argument, &run.delayed, 1},
                            {"help", no_argument, NULL, 'h'},
                            {}};
    int *const numbers[] = {&run.width, &run.layers, &run.batch, &run.steps};
    /* A delayed update first shows in the third loss. */
    const int least[] = {8, 1, 1, 3}, most[] = {1 << 15, 1 << 10, 1 << 15, 1 << 30};
    int flag, which;
    while ((flag = getopt_long(argc, argv, "h", flags, &which)) == 0) {
        if (!flags[which].has_arg)
            continue;
        char *end;
        long number = strtol(optarg, &end, 10);
        if (*end || number < least[which] || number > most[which])
            errx(2, "--%s is \"%s\"; it must be a whole number from %d to %d", flags[which].name, optarg, least[which],
                 most[which]);
        *numbers[which] = (int)number;
    }
    if (flag != -1 || optind < argc) {
        fputs(usage, flag == 'h' ? stdout : stderr);
        exit(flag == 'h' ? EXIT_SUCCESS : 2);
    }
    return run;
}

/* ---- Kernels, with a thread for each element of an activation ---- */

enum { BLOCK_THREADS = 256, FEATURES = 8 };

/* From -1 to 1, and the same for the same key. */
static __host__ __device__ float noise(uint64_t key)
{
    key = (key + 1) * 0x9E3779B97F4A7C15U;
    key = (key ^ key >> 32) * 0xD6E8FEB86659FD93U;
    return (float)(key >> 40) / (1 << 23) - 1;
}

/* A sample repeats a few features across the width, so that the task is as hard at any size. Each output should be a
 * function of the next feature. */
static __global__ void load_samples(int count, int width, uint64_t first_sample, float *x, float *target)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count)
        return;
    uint64_t key = (first_sample + i / width) * FEATURES;
    x[i] = noise(key + i % width % FEATURES);
    target[i] = sinf(2 * noise(key + (i % width + 1) % FEATURES));
}

static __global__ void activate(int count, const float *x, bf16 *hidden)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count)
        hidden[i] = __float2bfloat16(tanhf(x[i]));
}

/* Adds each sample's share of the mean squared error to its own sum, and replaces x by the gradient. */
static __global__ void compare(int count, int width, float scale, const float *target, float *x, bf16 *x_gradient,
                               float *losses)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count)
        return;
    float error = x[i] - target[i];
    atomicAdd(&losses[i / width], error * error / count);
    x[i] = scale * 2 * error / count;
    x_gradient[i] = __float2bfloat16(x[i]);
}

static __global__ void activate_backward(int count, const bf16 *hidden, const bf16 *hidden_gradient, float *sum,
                                         bf16 *x_gradient)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count)
        return;
    float value = __bfloat162float(hidden[i]);
    sum[i] += __bfloat162float(hidden_gradient[i]) * (1 - value * value);
    x_gradient[i] = __float2bfloat16(sum[i]);
}

/* ---- The model ---- */

struct model {
    settings run;
    int count; /* elements of one activation */
    engine_t *engine;
    cudaStream_t stream;
    cublasHandle_t cublas;
    float *x;     /* the sum of the layers so far, and in the backward pass its gradient */
    bf16 *hidden; /* of every layer */
    bf16 *x_gradient, *hidden_gradient;
    float *target, *losses, *losses_on_host;
    cudaEvent_t losses_arrived;
};

#define LAUNCH(kernel, net, ...)                                                                                     \
    do {                                                                                                             \
        kernel<<<((net).count - 1) / BLOCK_THREADS + 1, BLOCK_THREADS, 0, (net).stream>>>((net).count, __VA_ARGS__); \
        check(cudaGetLastError(), #kernel);                                                                          \
    } while (0)

/* c[rows, columns] = a[rows, depth] * b[depth, columns] + keep * c, where CUBLAS_OP_T says that a factor is stored
 * transposed. cuBLAS is column-major, so it sees the transpose of each matrix and is asked for c^T = b^T * a^T. */
static void multiply(const model &net, int rows, int columns, int depth, const void *a, cublasOperation_t a_form,
                     const void *b, cublasOperation_t b_form, float keep, void *c, cudaDataType c_type)
{
    const float one = 1;
    int a_stride = a_form == CUBLAS_OP_N ? depth : rows, b_stride = b_form == CUBLAS_OP_N ? columns : depth;
    CHECK(cublasGemmEx, net.cublas, b_form, a_form, columns, rows, depth, &one, b, CUDA_R_16BF, b_stride, a,
          CUDA_R_16BF, a_stride, &keep, c, c_type, columns, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

/* With --overlap, this is where the host waits for one layer's update while the GPU runs the layers before it. */
static const void *weight_of(const model &net, int layer)
{
    const void *weight = engine_weight(net.engine, layer);
    require(weight, "engine_weight", engine_last_error());
    return weight;
}

static void forward(const model &net, int rank)
{
    int batch = net.run.batch, width = net.run.width;
    LAUNCH(load_samples, net, width, (uint64_t)rank * batch, net.x, net.target);
    for (int layer = 0; layer < net.run.layers; layer++) {
        bf16 *hidden = net.hidden + (size_t)layer * net.count;
        LAUNCH(activate, net, net.x, hidden);
        multiply(net, batch, width, width, hidden, CUBLAS_OP_N, weight_of(net, layer), CUBLAS_OP_T, 1, net.x,
                 CUDA_R_32F);
    }
}

static void backward(const model &net)
{
    int batch = net.run.batch, width = net.run.width;
    float scale;
    CHECK(engine_backward_begin, net.engine, 0, &scale);
    CHECK(cudaMemsetAsync, net.losses, 0, batch * sizeof(float), net.stream);
    LAUNCH(compare, net, width, scale, net.target, net.x, net.x_gradient, net.losses);
    CHECK(cudaMemcpyAsync, net.losses_on_host, net.losses, batch * sizeof(float), cudaMemcpyDeviceToHost, net.stream);
    CHECK(cudaEventRecord, net.losses_arrived, net.stream);

    for (int layer = net.run.layers - 1; layer >= 0; layer--) {
        const bf16 *hidden = net.hidden + (size_t)layer * net.count;
        CHECK(engine_backward_block, net.engine, layer);
        void *gradient = engine_gradient(net.engine, layer, ENGINE_OVERWRITE);
        require(gradient, "engine_gradient", engine_last_error());
        multiply(net, width, width, batch, net.x_gradient, CUBLAS_OP_T, hidden, CUBLAS_OP_N, 0, gradient, CUDA_R_16BF);
        if (layer == 0)
            break;
        multiply(net, batch, width, width, net.x_gradient, CUBLAS_OP_N, weight_of(net, layer), CUBLAS_OP_N, 0,
                 net.hidden_gradient, CUDA_R_16BF);
        LAUNCH(activate_backward, net, hidden, net.hidden_gradient, net.x, net.x_gradient);
    }

    /* Only now, so that the GPU has work while the host waits. */
    CHECK(cudaEventSynchronize, net.losses_arrived);
    double loss = 0;
    for (int sample = 0; sample < batch; sample++)
        loss += net.losses_on_host[sample];
    CHECK(engine_backward_end, net.engine, loss, 1);
}

/* ---- Set-up ---- */

static void choose_gpu()
{
    engine_world *world;
    int32_t gpu;
    CHECK(engine_world_create, NULL, &world);
    CHECK(engine_world_query_gpu, world, &gpu);
    require(gpu != ENGINE_NO_GPU, "found no GPU, or no NVIDIA driver as new as this CUDA", "check nvidia-smi");
    CHECK(cudaSetDevice, gpu);
    engine_world_destroy(world);
}

static engine_t *start_engine(const settings &run, cudaStream_t stream)
{
    std::vector<engine_param> params(run.layers, {sizeof(engine_param), NULL, {run.width, run.width}, 2});
    std::vector<std::string> names(run.layers);
    for (int layer = 0; layer < run.layers; layer++) {
        names[layer] = "layer." + std::to_string(layer) + ".weight";
        params[layer].name = names[layer].c_str();
        params[layer].block = layer;
    }
    /* Adam moves every weight by about lr, and width * layers of them add up in each output. */
    char config[512];
    snprintf(config, sizeof config,
             R"({"bf16": {"enabled": true}, "gradient_clipping": 1,
                 "optimizer": {"type": "AdamW", "params": {"lr": %g}},
                 "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "%s"}},
                 "zero_engine": {"delayed_update": %s}})",
             0.2 / run.width / run.layers, run.offload ? "cpu" : "none", run.delayed ? "true" : "false");

    engine_options options = {sizeof options};
    options.config_json = config;
    options.params = params.data();
    options.param_count = run.layers;
    options.dtypes = ENGINE_BF16;
    options.flags = run.overlap ? ENGINE_OVERLAP_UPDATE : 0;
    options.device = ENGINE_CUDA;
    options.stream = stream;
    engine_t *engine;
    CHECK(engine_initialize, &options, &engine);
    return engine;
}

static void randomize_weights(const model &net)
{
    int64_t count = (int64_t)net.run.width * net.run.width;
    std::vector<float> values(count);
    float limit = 1 / sqrtf((float)net.run.width * net.run.layers);
    for (int layer = 0; layer < net.run.layers; layer++) {
        for (int64_t i = 0; i < count; i++)
            values[i] = limit * noise(~(layer * count + i));
        CHECK(engine_write, net.engine, layer, ENGINE_MASTER, 0, count, values.data());
    }
}

static model model_create(const settings &run)
{
    model net = {run, run.batch * run.width};
    CHECK(cudaStreamCreateWithFlags, &net.stream, cudaStreamNonBlocking);
    CHECK(cudaEventCreateWithFlags, &net.losses_arrived, cudaEventBlockingSync | cudaEventDisableTiming);
    CHECK(cublasCreate, &net.cublas);
    CHECK(cublasSetStream, net.cublas, net.stream);
    CHECK(cudaMalloc, &net.x, net.count * sizeof(float));
    CHECK(cudaMalloc, &net.target, net.count * sizeof(float));
    CHECK(cudaMalloc, &net.hidden, net.count * sizeof(bf16) * run.layers);
    CHECK(cudaMalloc, &net.x_gradient, net.count * sizeof(bf16));
    CHECK(cudaMalloc, &net.hidden_gradient, net.count * sizeof(bf16));
    CHECK(cudaMalloc, &net.losses, run.batch * sizeof(float));
    CHECK(cudaMallocHost, &net.losses_on_host, run.batch * sizeof(float));
    net.engine = start_engine(run, net.stream);
    randomize_weights(net);
    return net;
}

static void model_destroy(const model &net)
{
    engine_destroy(net.engine);
    void *buffers[] = {net.x, net.target, net.hidden, net.x_gradient, net.hidden_gradient, net.losses};
    for (void *buffer : buffers)
        CHECK(cudaFree, buffer);
    CHECK(cudaFreeHost, net.losses_on_host);
    CHECK(cublasDestroy, net.cublas);
    CHECK(cudaEventDestroy, net.losses_arrived);
    CHECK(cudaStreamDestroy, net.stream);
}

/* ---- Training ---- */

static void report(const model &net, const engine_state &state, double steps_per_second)
{
    const double mebibyte = 1 << 20;
    size_t free_bytes, total_bytes;
    engine_timings last = {sizeof last};
    CHECK(cudaMemGetInfo, &free_bytes, &total_bytes);
    CHECK(engine_query_timings, net.engine, &last);
    printf("%.1f million parameters, world size %d: %.2f steps a second\n",
           1e-6 * net.run.width * net.run.width * net.run.layers, state.world_size, steps_per_second);
    printf("GPU memory: the engine holds %.0f MiB (and %.0f MiB on the host); in all, %.0f of %.0f MiB are in use\n",
           state.device_bytes / mebibyte, state.host_bytes / mebibyte, (total_bytes - free_bytes) / mebibyte,
           total_bytes / mebibyte);
    printf("last step, in ms: reduce %.2f, copy to host %.2f, update %.2f, copy to device %.2f, gather %.2f, "
           "waited %.2f\n",
           1e3 * last.reduce, 1e3 * last.copy_to_host, 1e3 * last.update, 1e3 * last.copy_to_device, 1e3 * last.gather,
           1e3 * last.waited);
}

int main(int argc, char **argv)
{
    settings run = read_flags(argc, argv);
    choose_gpu();
    model net = model_create(run);
    engine_state state = {sizeof state};
    CHECK(engine_query, net.engine, &state);

    using clock = std::chrono::steady_clock;
    clock::time_point start;
    double first_loss = 0;
    for (int step = 1; step <= run.steps; step++) {
        forward(net, state.rank);
        backward(net);
        CHECK(engine_step, net.engine);

        CHECK(engine_query, net.engine, &state);
        if (state.rank == 0 && (step == 1 || step % ((run.steps + 9) / 10) == 0 || step == run.steps))
            printf("step %5d  loss %.5f\n", step, state.loss);
        if (step == 1) { /* it loaded the kernels, so it is not timed */
            first_loss = state.loss;
            start = clock::now();
        }
    }
    double steps_per_second = (run.steps - 1) / std::chrono::duration<double>(clock::now() - start).count();

    CHECK(engine_synchronize, net.engine);
    if (state.rank == 0)
        report(net, state, steps_per_second);
    model_destroy(net);
    require(state.loss < first_loss, "training failed", "the loss did not fall");
    return EXIT_SUCCESS;
}
