/* Text that grows in memory. A lack of memory is kept until text_buffer_status is asked. */
#ifndef ENGINE_TEXT_BUFFER_H
#define ENGINE_TEXT_BUFFER_H

#include "zero-engine/engine.h"

/* All zeros is empty. */
typedef struct {
    char *bytes; /* with a zero byte after them */
    size_t length, capacity;
    bool ran_out;
} text_buffer;

void text_buffer_destroy(text_buffer *text);
engine_status text_buffer_status(const text_buffer *text);

/* Not for floating-point numbers, which the host's locale would change. */
__attribute__((format(printf, 2, 3))) void text_buffer_add(text_buffer *text, const char *format, ...);

#endif
