#include "engine/text/safe_json.h"

#include <stdlib.h>

char *safe_json_print(const json_t *value, size_t flags)
{
    size_t length = json_dumpb(value, NULL, 0, flags);
    char *text = length ? calloc(length + 1, 1) : NULL;
    if (text && json_dumpb(value, text, length, flags) == length)
        return text;
    free(text);
    return NULL;
}

json_t *json_with_item(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

json_t *json_with_member(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}
