/* What mpirun tells a process, for the time before there is an engine to ask. */
#ifndef BENCH_LAUNCHER_H
#define BENCH_LAUNCHER_H

#include <stdlib.h>

static inline int launcher_number(const char *variable, int without_launcher)
{
    const char *text = getenv(variable);
    return text ? (int)strtol(text, NULL, 10) : without_launcher;
}

static inline int launcher_rank(void)
{
    return launcher_number("OMPI_COMM_WORLD_RANK", 0);
}

static inline int launcher_size(void)
{
    return launcher_number("OMPI_COMM_WORLD_SIZE", 1);
}

#endif
