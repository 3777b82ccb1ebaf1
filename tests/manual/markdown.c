#include "tests/manual/markdown.h"

#include <ctype.h>
#include <string.h>

char *markdown_next(char **rest, const char *opening, const char *closing)
{
    char *start = strstr(*rest, opening), *end = start ? strstr(start + strlen(opening), closing) : NULL;
    if (!end)
        return NULL;
    *end = '\0';
    *rest = end + strlen(closing);
    return start + strlen(opening);
}

void markdown_blank_code_blocks(char *page)
{
    for (char *start, *end; (start = strstr(page, "```")) && (end = strstr(start + 3, "```")); page = end)
        memset(start, ' ', end + 3 - start);
}

void markdown_drop_indentation(char *text)
{
    char *out = text;
    for (const char *next = text; *next; next++)
        if (*next != ' ' || (out > text && out[-1] != '\n'))
            *out++ = *next;
    *out = '\0';
}

static const char *anchor_of(char *heading)
{
    char *out = heading;
    for (const char *next = heading + strspn(heading, "# "); *next; next++)
        if (isalnum((unsigned char)*next) || strchr(" -_", *next))
            *out++ = (char)(*next == ' ' ? '-' : tolower((unsigned char)*next));
    *out = '\0';
    return heading;
}

bool markdown_has_anchor(char *page, const char *anchor)
{
    markdown_blank_code_blocks(page);
    for (char *line; (line = strsep(&page, "\n"));)
        if (*line == '#' && strcmp(anchor_of(line), anchor) == 0)
            return true;
    return false;
}
