/* As much of Markdown as the manual uses. All of it works in place. */
#ifndef TESTS_MANUAL_MARKDOWN_H
#define TESTS_MANUAL_MARKDOWN_H

#include <stdbool.h>

/* Cuts out the next text between `opening` and `closing`, and moves *rest past it. NULL when there is no more. */
char *markdown_next(char **rest, const char *opening, const char *closing);

void markdown_blank_code_blocks(char *page);
void markdown_drop_indentation(char *text);

/* Whether a heading has this anchor, as GitHub makes them. It spoils the page. */
bool markdown_has_anchor(char *page, const char *anchor);

#endif
