/* JSON's strings and numbers, added to a text. They are the same in every locale. */
#ifndef ENGINE_TEXT_JSON_TEXT_H
#define ENGINE_TEXT_JSON_TEXT_H

#include "engine/text/buffer.h"

/* Without the quotes, so that a string can be made of parts. */
void json_text_add_escaped(text_buffer *text, const char *utf8);
void json_text_add_string(text_buffer *text, const char *utf8);

/* With digits enough to give the same bits back. What JSON lacks becomes "nan", "inf" or "-inf". */
void json_text_add_number(text_buffer *text, double number);

#endif
