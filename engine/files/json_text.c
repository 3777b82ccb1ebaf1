#include "engine/files/json_text.h"

#include "engine/config/plain_locale.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void json_text_destroy(json_text *text)
{
    free(text->bytes);
    *text = (json_text){0};
}

engine_status json_text_status(const json_text *text)
{
    return text->ran_out ? FAIL(ENGINE_ERROR_MEMORY, "out of host memory for a file's description") : ENGINE_OK;
}

static bool make_room(json_text *text, int length)
{
    text->ran_out |= length < 0;
    size_t needed = text->length + (size_t)length + 1;
    if (text->ran_out || needed <= text->capacity)
        return !text->ran_out;
    size_t capacity = 2 * needed + 1024;
    char *grown = realloc(text->bytes, capacity);
    text->ran_out = !grown;
    if (grown)
        *text = (json_text){grown, text->length, capacity, false};
    return grown;
}

void json_text_add(json_text *text, const char *format, ...)
{
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, arguments);
    if (make_room(text, length))
        text->length += vsnprintf(text->bytes + text->length, (size_t)length + 1, format, again);
    va_end(again);
    va_end(arguments);
}

static bool needs_escape(char byte)
{
    return (unsigned char)byte < ' ' || byte == '"' || byte == '\\';
}

void json_text_add_escaped(json_text *text, const char *utf8)
{
    while (*utf8) {
        int plain = 0;
        while (!needs_escape(utf8[plain]))
            plain++;
        json_text_add(text, "%.*s", plain, utf8);
        utf8 += plain;
        if (*utf8)
            json_text_add(text, "\\u%04x", (unsigned)*utf8++);
    }
}

void json_text_add_string(json_text *text, const char *utf8)
{
    json_text_add(text, "\"");
    json_text_add_escaped(text, utf8);
    json_text_add(text, "\"");
}

void json_text_add_number(json_text *text, double number)
{
    locale_t hosts;
    if (!isfinite(number)) {
        json_text_add_string(text, isnan(number) ? "nan" : number > 0 ? "inf" : "-inf");
    } else if (plain_locale_enter(&hosts) == ENGINE_OK) {
        json_text_add(text, "%.17g", number);
        plain_locale_leave(hosts);
    } else {
        text->ran_out = true;
    }
}
