/* The shape of the GPT-2 in a safetensors file or a checkpoint. */
#ifndef GPT_STORED_SHAPE_H
#define GPT_STORED_SHAPE_H

#include "tensors.h"

/* All but heads and context, which tensors do not tell. `flag` is for messages. */
bool stored_shape_read(const char *flag, const char *path, model_shape *shape);

#endif
