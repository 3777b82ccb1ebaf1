#include "bench/update/backward.h"

static engine_status write_gradient(engine_t *engine, size_t tensor, const engine_param *param, uint32_t seed)
{
    engine_status status = engine_backward_block(engine, param->block);
    if (status != ENGINE_OK)
        return status;
    uint16_t *gradient = engine_gradient(engine, tensor, ENGINE_OVERWRITE);
    if (!gradient)
        return ENGINE_ERROR_ARGUMENT;
    /* Either sign, from 2^-9 to 2^-7: a norm far above the limit. */
    for (uint32_t i = 0, count = (uint32_t)(param->shape[0] * param->shape[1]); i < count; i++)
        gradient[i] = (uint16_t)(0x3B00 | ((i + seed) * 2654435761U >> 16 & 0x80FF));
    return ENGINE_OK;
}

engine_status backward_with_noise(engine_t *engine, const model_shapes *model, uint32_t seed)
{
    engine_status status = engine_backward_begin(engine, 0, NULL);
    for (size_t tensor = model->count; status == ENGINE_OK && tensor-- > 0;)
        status = write_gradient(engine, tensor, &model->params[tensor], seed);
    if (status == ENGINE_OK)
        status = engine_backward_end(engine, 0, 1);
    return status == ENGINE_OK ? engine_query(engine, &(engine_state){.size = sizeof(engine_state)}) : status;
}
