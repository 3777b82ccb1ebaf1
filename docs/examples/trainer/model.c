#include "model.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

/* From -1 to 1, and the same for the same key. */
static float noise(uint64_t key)
{
    key = (key + 1) * 0x9E3779B97F4A7C15U;
    key = (key ^ key >> 32) * 0xD6E8FEB86659FD93U;
    return (float)(key >> 40) / (1 << 23) - 1;
}

int tensor_length(int tensor)
{
    return tensor % 2 ? WIDTH : WIDTH * WIDTH;
}

void initial_values(int tensor, float *values)
{
    for (int i = 0; i < tensor_length(tensor); i++)
        values[i] = noise(~((uint64_t)tensor * MAX_LENGTH + i)) / sqrtf(WIDTH);
}

double learning_rate(int step)
{
    return 0.01 * (STEPS - step) / STEPS;
}

void load_batch(activations *batch, int first_sample, int samples)
{
    batch->samples = samples;
    for (int sample = 0; sample < samples; sample++) {
        float *x = batch->x[0][sample];
        for (int i = 0; i < WIDTH; i++)
            x[i] = noise((uint64_t)(first_sample + sample) * WIDTH + i);
        for (int i = 0; i < WIDTH; i++)
            batch->target[sample][i] = 0.3F + 0.5F * sinf(x[WIDTH - 1 - i]);
    }
}

void layer_forward(activations *batch, int layer, const float *weight, const float *bias)
{
    for (int sample = 0; sample < batch->samples; sample++)
        for (int out = 0; out < WIDTH; out++) {
            float sum = bias[out];
            for (int in = 0; in < WIDTH; in++)
                sum += weight[out * WIDTH + in] * batch->x[layer][sample][in];
            batch->x[layer + 1][sample][out] = tanhf(sum);
        }
}

double loss_backward(activations *batch, float scale)
{
    double loss = 0;
    for (int sample = 0; sample < batch->samples; sample++)
        for (int i = 0; i < WIDTH; i++) {
            float error = batch->x[LAYERS][sample][i] - batch->target[sample][i];
            loss += error * error;
            batch->x_gradient[sample][i] = scale * 2 * error / (float)batch->samples;
        }
    return loss / batch->samples;
}

void layer_backward(activations *batch, int layer, const float *weight, float *weight_gradient, float *bias_gradient)
{
    for (int sample = 0; sample < batch->samples; sample++) {
        float below[WIDTH] = {0};
        for (int out = 0; out < WIDTH; out++) {
            float y = batch->x[layer + 1][sample][out], sum_gradient = batch->x_gradient[sample][out] * (1 - y * y);
            bias_gradient[out] += sum_gradient;
            for (int in = 0; in < WIDTH; in++) {
                weight_gradient[out * WIDTH + in] += sum_gradient * batch->x[layer][sample][in];
                below[in] += sum_gradient * weight[out * WIDTH + in];
            }
        }
        memcpy(batch->x_gradient[sample], below, sizeof below);
    }
}
