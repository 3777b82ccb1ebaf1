/* Printing the JSON reports that the library gives. */
#ifndef ENGINE_CLI_REPORT_H
#define ENGINE_CLI_REPORT_H

#include <jansson.h>
#include <stdbool.h>

const char *report_text(const json_t *object, const char *key);
long long report_integer(const json_t *object, const char *key);

/* `ending`, unless there is just one. */
static inline const char *report_plural(long long count, const char *ending)
{
    return count == 1 ? "" : ending;
}

/* Frees the text. NULL if there is none. */
json_t *report_parse(char *text);
void report_print_json(const json_t *report);

/* Frees the report, and says whether it reached standard output. If not, that is said on standard error. */
bool report_finish(json_t *report);

/* Prints the library's last error, and gives the exit status. */
int report_failure(void);

#endif
