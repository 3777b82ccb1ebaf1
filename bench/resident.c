#include "bench/resident.h"

#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool resident_reset_peak(void)
{
    /* Freed memory that malloc kept would hide a new buffer. */
    malloc_trim(0);
    FILE *file = fopen("/proc/self/clear_refs", "we");
    if (!file)
        return false;
    bool is_written = fputs("5", file) >= 0;
    return fclose(file) == 0 && is_written;
}

bool resident_peak(int64_t *bytes)
{
    static const char key[] = "VmHWM:";
    FILE *file = fopen("/proc/self/status", "re");
    if (!file)
        return false;
    char line[256];
    bool is_found = false;
    while (!is_found && fgets(line, sizeof line, file))
        is_found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    *bytes = is_found ? 1024 * strtoll(line + strlen(key), NULL, 10) : 0;
    errno = is_found ? 0 : ENODATA;
    return is_found;
}
