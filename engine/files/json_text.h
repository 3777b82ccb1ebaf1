/* Writing JSON text, the same in every locale. A lack of memory is kept until json_text_status is asked. */
#ifndef ENGINE_FILES_JSON_TEXT_H
#define ENGINE_FILES_JSON_TEXT_H

#include "zero-engine/engine.h"

/* All zeros is empty. */
typedef struct {
    char *bytes; /* with a zero byte after them */
    size_t length, capacity;
    bool ran_out;
} json_text;

void json_text_destroy(json_text *text);
engine_status json_text_status(const json_text *text);

/* As it is: no quotes are added, and no floating-point number may be in it. */
__attribute__((format(printf, 2, 3))) void json_text_add(json_text *text, const char *format, ...);

/* Without the quotes, so that a string can be made of parts. */
void json_text_add_escaped(json_text *text, const char *utf8);
void json_text_add_string(json_text *text, const char *utf8);

/* With digits enough to give the same bits back. What JSON lacks becomes "nan", "inf" or "-inf". */
void json_text_add_number(json_text *text, double number);

#endif
