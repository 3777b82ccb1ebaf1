/* Looks for a quoted message among the string literals of C source. */
#ifndef TESTS_MANUAL_LITERALS_H
#define TESTS_MANUAL_LITERALS_H

#include <stdbool.h>

/* Rewrites source in place to its literals, one a line, with adjacent ones joined. */
void literals_keep(char *source);

/* Whether one of those lines holds the message, in which "…" stands for any text. */
bool literals_hold(const char *literals, const char *message);

#endif
