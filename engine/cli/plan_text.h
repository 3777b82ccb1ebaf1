/* The report of `zero-engine plan`, for a reader. */
#ifndef CLI_PLAN_TEXT_H
#define CLI_PLAN_TEXT_H

#include <jansson.h>

void plan_text_print(const json_t *report);

#endif
