#include "tests/manual/literals.h"

#include <string.h>

/* Gives what follows the closing quote. `out` may be NULL. */
static const char *read_quoted(const char *opening, char **out)
{
    const char quote = *opening, *next = opening + 1;
    for (; *next && *next != quote; next++) {
        next += *next == '\\' && next[1];
        if (out)
            *(*out)++ = *next;
    }
    return next + (*next != '\0');
}

void literals_keep(char *source)
{
    char *out = source;
    for (const char *next = source; *next;) {
        if (strncmp(next, "/*", 2) == 0) {
            const char *end = strstr(next, "*/");
            next = end ? end + 2 : next + strlen(next);
        } else if (*next == '\'') {
            next = read_quoted(next, NULL);
        } else if (*next == '"') {
            next = read_quoted(next, &out);
            next += strspn(next, " \n\\");
            if (*next != '"')
                *out++ = '\n';
        } else {
            next++;
        }
    }
    *out = '\0';
}

static bool line_holds(const char *line, const char *end, const char *message)
{
    static const char gap[] = "…";
    const char *next_gap = strstr(message, gap);
    size_t length = next_gap ? (size_t)(next_gap - message) : strlen(message);
    const char *found = memmem(line, end - line, message, length);
    return found && (!next_gap || line_holds(found + length, end, next_gap + strlen(gap)));
}

bool literals_hold(const char *literals, const char *message)
{
    for (const char *line = literals, *end; (end = strchr(line, '\n')); line = end + 1)
        if (line_holds(line, end, message))
            return true;
    return false;
}
