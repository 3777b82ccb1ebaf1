#include "engine/safe_json.h"

#include <stdint.h>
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

bool safe_json_is_utf8(const char *text, size_t length)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (size_t at = 0; at < length;) {
        uint32_t code = (unsigned char)text[at++];
        if (code < 0x80)
            continue;
        size_t tail = (size_t)(code >= 0xC0) + (code >= 0xE0) + (code >= 0xF0);
        if (tail == 0 || code >= 0xF8 || tail > length - at)
            return false;
        code &= 0x3FU >> tail;
        for (size_t end = at + tail; at < end; at++) {
            if ((text[at] & 0xC0) != 0x80)
                return false;
            code = code << 6 | (text[at] & 0x3F);
        }
        if (code < least[tail] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
            return false;
    }
    return true;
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
