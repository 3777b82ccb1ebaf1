#include "tensors.h"

#include "bench/random.h"

#include <stdio.h>
#include <stdlib.h>

enum { NAME_BYTES = 64 };

typedef enum { FILL_ZEROS, FILL_ONES, FILL_NORMAL, FILL_RESIDUAL } tensor_fill;

typedef struct {
    const char *name;
    size_t rows, columns; /* a vector has no rows */
    tensor_fill fill;
} tensor_form;

size_t tensors_count(const model_shape *shape)
{
    return EMBEDDING_TENSORS + shape->layers * LAYER_TENSORS + FINAL_TENSORS;
}

uint32_t tensors_block_count(const model_shape *shape)
{
    return (uint32_t)shape->layers + 2;
}

tensor_range tensors_of_block(const model_shape *shape, uint32_t block)
{
    if (block == 0)
        return (tensor_range){0, EMBEDDING_TENSORS};
    size_t first = EMBEDDING_TENSORS + (size_t)(block - 1) * LAYER_TENSORS;
    return (tensor_range){first, first + (block <= shape->layers ? LAYER_TENSORS : FINAL_TENSORS)};
}

static uint32_t block_of(size_t tensor)
{
    return tensor < EMBEDDING_TENSORS ? 0 : 1 + (uint32_t)((tensor - EMBEDDING_TENSORS) / LAYER_TENSORS);
}

static tensor_form form_of(const model_shape *shape, size_t tensor)
{
    size_t width = shape->width, hidden = MLP_EXPANSION * width;
    const tensor_form embeddings[] = {
        [TOKEN_EMBEDDING] = {"wte.weight", shape->vocabulary, width, FILL_NORMAL},
        [POSITION_EMBEDDING] = {"wpe.weight", shape->positions, width, FILL_NORMAL},
    };
    const tensor_form layer[] = {
        [NORM1_WEIGHT] = {"ln_1.weight", 0, width, FILL_ONES},
        [NORM1_BIAS] = {"ln_1.bias", 0, width, FILL_ZEROS},
        [QKV_WEIGHT] = {"attn.c_attn.weight", width, 3 * width, FILL_NORMAL},
        [QKV_BIAS] = {"attn.c_attn.bias", 0, 3 * width, FILL_ZEROS},
        [MERGE_WEIGHT] = {"attn.c_proj.weight", width, width, FILL_RESIDUAL},
        [MERGE_BIAS] = {"attn.c_proj.bias", 0, width, FILL_ZEROS},
        [NORM2_WEIGHT] = {"ln_2.weight", 0, width, FILL_ONES},
        [NORM2_BIAS] = {"ln_2.bias", 0, width, FILL_ZEROS},
        [EXPAND_WEIGHT] = {"mlp.c_fc.weight", width, hidden, FILL_NORMAL},
        [EXPAND_BIAS] = {"mlp.c_fc.bias", 0, hidden, FILL_ZEROS},
        [CONTRACT_WEIGHT] = {"mlp.c_proj.weight", hidden, width, FILL_RESIDUAL},
        [CONTRACT_BIAS] = {"mlp.c_proj.bias", 0, width, FILL_ZEROS},
    };
    const tensor_form final[] = {
        [FINAL_NORM_WEIGHT] = {"ln_f.weight", 0, width, FILL_ONES},
        [FINAL_NORM_BIAS] = {"ln_f.bias", 0, width, FILL_ZEROS},
    };

    uint32_t block = block_of(tensor);
    size_t place = tensor - tensors_of_block(shape, block).first;
    if (block == 0)
        return embeddings[place];
    return block <= shape->layers ? layer[place] : final[place];
}

static engine_param describe(const model_shape *shape, size_t tensor, char *name)
{
    tensor_form form = form_of(shape, tensor);
    engine_param param = {.size = sizeof param, .name = name, .block = block_of(tensor)};
    const char *prefix = shape->has_name_prefix ? NAME_PREFIX : "";
    if (param.block >= 1 && param.block <= shape->layers)
        snprintf(name, NAME_BYTES, "%sh.%u.%s", prefix, param.block - 1, form.name);
    else
        snprintf(name, NAME_BYTES, "%s%s", prefix, form.name);
    if (form.rows)
        param.shape[param.ndim++] = (int64_t)form.rows;
    else
        param.flags = ENGINE_NO_DECAY;
    param.shape[param.ndim++] = (int64_t)form.columns;
    return param;
}

engine_param *tensors_describe(const model_shape *shape)
{
    size_t count = tensors_count(shape);
    engine_param *params = calloc(count, sizeof *params + NAME_BYTES);
    if (!params)
        return NULL;
    char *names = (char *)(params + count);
    for (size_t tensor = 0; tensor < count; tensor++)
        params[tensor] = describe(shape, tensor, names + tensor * NAME_BYTES);
    return params;
}

size_t tensors_element_count(const model_shape *shape, size_t tensor)
{
    tensor_form form = form_of(shape, tensor);
    return form.rows ? form.rows * form.columns : form.columns;
}

size_t tensors_parameter_count(const model_shape *shape)
{
    size_t total = 0;
    for (size_t tensor = 0; tensor < tensors_count(shape); tensor++)
        total += tensors_element_count(shape, tensor);
    return total;
}

void tensors_initial_values(const model_shape *shape, size_t tensor, uint64_t seed, size_t first, size_t count,
                            float *values)
{
    tensor_fill fill = form_of(shape, tensor).fill;
    /* Each layer adds to the residual stream twice; this keeps the sum's variance the same at any depth. */
    double deviation = fill == FILL_RESIDUAL ? 0.02 / sqrt(2 * (double)shape->layers) : 0.02;
    uint64_t key = random_derive(random_derive(seed, RANDOM_WEIGHTS), tensor);
    for (size_t i = 0; i < count; i++) {
        if (fill == FILL_ZEROS || fill == FILL_ONES)
            values[i] = fill == FILL_ONES ? 1 : 0;
        else
            values[i] = (float)(deviation * random_normal(random_derive(key, first + i)));
    }
}
