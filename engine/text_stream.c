#include "engine/text_stream.h"

#include <stdlib.h>
#include <string.h>

static ssize_t append(void *context, const char *bytes, size_t count)
{
    text_stream *stream = context;
    size_t length = stream->length + count;
    if (length > stream->capacity) {
        char *larger = realloc(stream->text, 2 * length + 1);
        if (!larger)
            return 0;
        stream->text = larger;
        stream->capacity = 2 * length;
    }
    *(char *)mempcpy(stream->text + stream->length, bytes, count) = '\0';
    stream->length = length;
    return (ssize_t)count;
}

bool text_stream_create(text_stream *stream)
{
    *stream = (text_stream){.text = calloc(1, 1)};
    stream->file = stream->text ? fopencookie(stream, "w", (cookie_io_functions_t){.write = append}) : NULL;
    return stream->file;
}

void text_stream_destroy(text_stream *stream)
{
    if (stream->file)
        fclose(stream->file);
    free(stream->text);
    *stream = (text_stream){0};
}

bool text_stream_flush(text_stream *stream)
{
    return fflush(stream->file) == 0 && !ferror(stream->file);
}
