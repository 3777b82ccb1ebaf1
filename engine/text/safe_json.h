/* JSON text to and from jansson's values. When an allocation fails, jansson 2.14's own parser and json_dumps drop bytes
 * in silence or abort, so the library uses these in their place. */
#ifndef ENGINE_TEXT_SAFE_JSON_H
#define ENGINE_TEXT_SAFE_JSON_H

#include <jansson.h>

enum { SAFE_JSON_MAX_DEPTH = 128 };

typedef enum { JSON_INVALID, JSON_CUT_SHORT, JSON_DUPLICATE_KEY, JSON_OUT_OF_MEMORY } json_fault_kind;

typedef struct {
    json_fault_kind kind;
    const char *reason;
    size_t offset; /* of the first byte that was not taken */
    int line;
} json_fault;

/* Any strict JSON value, in any locale, or NULL with *fault filled in. Strings may not hold U+0000. */
json_t *safe_json_parse(const char *text, size_t length, json_fault *fault);

/* As json_dumps: to be freed, and NULL without memory or for a NULL value. Needs the plain locale for reals. */
char *safe_json_print(const json_t *value, size_t flags);

/* Both take over their arguments and give back the container, or NULL if an argument is NULL or memory ran out. So a
 * value that is built with them is whole or NULL. */
json_t *json_with_item(json_t *array, json_t *item);
json_t *json_with_member(json_t *object, const char *key, json_t *value);

#endif
