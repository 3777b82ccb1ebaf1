/* A stream that writes to memory. Unlike glibc's open_memstream, it sets ferror when it cannot grow. */
#ifndef ENGINE_TEXT_STREAM_H
#define ENGINE_TEXT_STREAM_H

#include <stdbool.h>
#include <stdio.h>

typedef struct {
    FILE *file;
    char *text;
    size_t length, capacity;
} text_stream;

/* False without memory. The stream must stay at its address. */
bool text_stream_create(text_stream *stream);
void text_stream_destroy(text_stream *stream);

/* Brings `text` and `length` up to date. False if anything that was written has been lost. */
bool text_stream_flush(text_stream *stream);

#endif
