/* The parameter table of safetensors files, with a block for each layer number in the names. */
#ifndef CLI_STORED_MODEL_H
#define CLI_STORED_MODEL_H

#include "models.h"

#include <jansson.h>

typedef struct {
    model_shapes *model;
    json_t *blocks;      /* by a name's start, up to its layer number */
    size_t buffer_count; /* tensors left out */
} stored_model;

/* Appends a file's tensors. On failure the model has a `problem`, valid until the library's next error. */
bool stored_model_add_file(stored_model *stored, const char *path);

#endif
