#include "bench/update/shapes.h"

#include <stdio.h>

enum { LAYERS = 12, WIDTH = 768, VOCABULARY = 50257, CONTEXT = 1024 };

static void add_tensor(model_shapes *model, uint32_t block, int rows, int columns)
{
    char *name = model->names[model->count];
    snprintf(name, sizeof model->names[0], "tensor.%zu", model->count);
    model->params[model->count++] = (engine_param){.size = sizeof(engine_param),
                                                   .name = name,
                                                   .shape = {rows, columns},
                                                   .ndim = 2,
                                                   .block = block,
                                                   .flags = rows == 1 ? ENGINE_NO_DECAY : 0};
    model->element_count += (int64_t)rows * columns;
}

/* A layer norm is one row and its bias. */
static void add_with_bias(model_shapes *model, uint32_t block, int rows, int columns)
{
    add_tensor(model, block, rows, columns);
    add_tensor(model, block, 1, columns);
}

void shapes_of_gpt2(model_shapes *model)
{
    *model = (model_shapes){0};
    add_tensor(model, 0, VOCABULARY, WIDTH);
    add_tensor(model, 0, CONTEXT, WIDTH);
    for (uint32_t block = 1; block <= LAYERS; block++) {
        add_with_bias(model, block, 1, WIDTH);
        add_with_bias(model, block, WIDTH, 3 * WIDTH);
        add_with_bias(model, block, WIDTH, WIDTH);
        add_with_bias(model, block, 1, WIDTH);
        add_with_bias(model, block, WIDTH, 4 * WIDTH);
        add_with_bias(model, block, 4 * WIDTH, WIDTH);
    }
    add_with_bias(model, LAYERS + 1, 1, WIDTH);
}

void shapes_of_equal_blocks(model_shapes *model, uint32_t block_count)
{
    *model = (model_shapes){0};
    for (uint32_t block = 0; block < block_count; block++)
        add_tensor(model, block, 2048, 2048);
}

void shapes_of_ten_blocks(model_shapes *model, int64_t element_count)
{
    *model = (model_shapes){0};
    for (uint32_t block = 0; block < 10; block++)
        add_tensor(model, block, (int)(element_count / 10000), 1000);
}
