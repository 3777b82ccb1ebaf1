/* What a trainer keeps when it takes on the engine: its model, data and schedule. Here that is a small tanh MLP. */
#ifndef DOCS_EXAMPLES_TRAINER_MODEL_H
#define DOCS_EXAMPLES_TRAINER_MODEL_H

enum { LAYERS = 3, WIDTH = 32, MAX_BATCH = 12, STEPS = 200 };

/* Tensor 2 * layer is a layer's weight, and the next is its bias. */
enum { TENSORS = 2 * LAYERS, MAX_LENGTH = WIDTH * WIDTH };

typedef struct {
    int samples;
    float x[LAYERS + 1][MAX_BATCH][WIDTH]; /* each layer's input, and the last one's output */
    float target[MAX_BATCH][WIDTH];
    float x_gradient[MAX_BATCH][WIDTH];
} activations;

int tensor_length(int tensor);
void initial_values(int tensor, float *values);
double learning_rate(int step);
void load_batch(activations *batch, int first_sample, int samples);

void layer_forward(activations *batch, int layer, const float *weight, const float *bias);

/* Gives the mean loss, and starts the backward pass with the gradient of scale * loss. */
double loss_backward(activations *batch, float scale);

/* Adds to the two gradients. */
void layer_backward(activations *batch, int layer, const float *weight, float *weight_gradient, float *bias_gradient);

#endif
