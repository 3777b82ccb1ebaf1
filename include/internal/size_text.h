/* A number of bytes as a message gives it. */
#ifndef INTERNAL_SIZE_TEXT_H
#define INTERNAL_SIZE_TEXT_H

#include <stdint.h>
#include <stdio.h>

typedef struct {
    char text[32];
} size_text;

/* In the largest unit up to GiB of which there is at least one, such as "30.1 GiB" or "12.0 KiB". */
static inline size_text size_describe(int64_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB"};
    int unit = (bytes >= 1 << 10) + (bytes >= 1 << 20) + (bytes >= 1 << 30);
    size_text words;
    snprintf(words.text, sizeof words.text, "%.*f %s", unit > 0, (double)bytes / (1 << 10 * unit), units[unit]);
    return words;
}

#endif
