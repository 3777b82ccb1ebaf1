#include "report.h"

#include "overrides.h"

#include <stdio.h>
#include <stdlib.h>
#include <zero-engine/engine.h>

const char *report_text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

long long report_integer(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

json_t *report_parse(char *text)
{
    json_t *report = text ? json_loads(text, 0, NULL) : NULL;
    free(text);
    return report;
}

void report_print_json(const json_t *report)
{
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    putchar('\n');
}

bool report_finish(json_t *report)
{
    bool is_written = report && fflush(stdout) == 0 && !ferror(stdout);
    json_decref(report);
    if (!is_written)
        fputs("zero-engine: cannot write the report\n", stderr);
    return is_written;
}

int report_failure(void)
{
    fprintf(stderr, "zero-engine: %s\n", overrides_reword(engine_last_error()).text);
    return EXIT_FAILURE;
}
