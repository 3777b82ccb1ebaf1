/* Checking and making UTF-8. */
#ifndef ENGINE_TEXT_ENCODING_H
#define ENGINE_TEXT_ENCODING_H

#include "zero-engine/engine.h"

/* From the bytes of a config, as an editor saved them, to UTF-8 whose lines end in '\n'. `text` ends at its only zero
 * byte, and is freed with free(). `source` names the bytes in messages. */
engine_status encoding_decode(const char *source, const char *bytes, size_t byte_count, char **text);

bool encoding_is_utf8(const char *text);

/* Makes other people's UTF-8 fit for a one-line message: no control characters, and no cut-off last character. */
void encoding_make_printable(char *text);

/* Writes up to four bytes, and gives their number. */
size_t encoding_put_utf8(uint32_t code, char *text);

/* The character that two units of UTF-16 make, or 0 if they are no pair. */
uint32_t encoding_join_surrogates(uint32_t first, uint32_t second);

#endif
