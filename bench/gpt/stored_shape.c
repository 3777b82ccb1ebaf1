#include "stored_shape.h"

#include "bench/failure.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

static size_t extent(const json_t *tensor, size_t axis)
{
    return (size_t)json_integer_value(json_array_get(json_object_get(tensor, "shape"), axis));
}

/* The engine compares every other name and shape when it reads the weights. */
static void take_from_tensor(const json_t *tensor, model_shape *shape)
{
    const char *name = json_string_value(json_object_get(tensor, "name"));
    bool has_prefix = strncmp(name, NAME_PREFIX, strlen(NAME_PREFIX)) == 0;
    name += has_prefix ? strlen(NAME_PREFIX) : 0;
    if (strcmp(name, "wte.weight") == 0) {
        shape->vocabulary = extent(tensor, 0);
        shape->width = extent(tensor, 1);
        shape->has_name_prefix = has_prefix;
    } else if (strcmp(name, "wpe.weight") == 0) {
        shape->positions = extent(tensor, 0);
    } else if (strncmp(name, "h.", 2) == 0) {
        size_t layer = strtoul(name + 2, NULL, 10);
        if (layer >= shape->layers)
            shape->layers = layer < SIZE_MAX ? layer + 1 : layer;
    }
}

static bool check_size(const char *flag, const char *path, const char *what, size_t size, size_t most)
{
    if (size == 0)
        return FAIL("%s %s is no GPT-2 with Hugging Face's names: it has no %s", flag, path, what);
    return size <= most || FAIL("%s %s has %zu %s, and the limit is %zu", flag, path, size, what, most);
}

bool stored_shape_read(const char *flag, const char *path, model_shape *shape)
{
    char *text;
    if (engine_inspect(path, 0, &text) != ENGINE_OK)
        return FAIL("%s: %s", flag, engine_last_error());
    json_t *report = json_loads(text, 0, NULL);
    free(text);
    if (!report)
        return FAIL("out of memory");

    *shape = (model_shape){0};
    const json_t *tensors = json_object_get(report, "tensors");
    for (size_t i = 0; i < json_array_size(tensors); i++)
        take_from_tensor(json_array_get(tensors, i), shape);
    json_decref(report);
    return check_size(flag, path, "rows of wte.weight", shape->vocabulary, MAX_VOCABULARY) &&
           check_size(flag, path, "columns of wte.weight", shape->width, MAX_WIDTH) &&
           check_size(flag, path, "rows of wpe.weight", shape->positions, MAX_CONTEXT) &&
           check_size(flag, path, "layers", shape->layers, MAX_LAYERS);
}
