#include "bench/clock.h"
#include "bench/failure.h"
#include "bench/sweep/processor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void read_name(processor *host)
{
    snprintf(host->name, sizeof host->name, "an unknown CPU");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    char line[256];
    while (fgets(line, sizeof line, file) && sscanf(line, "model name : %255[ -~]", host->name) != 1)
        continue;
    fclose(file);
}

static bool open_cpu(processor *host, const void *pattern, size_t pattern_bytes)
{
    read_name(host);
    host->gradients = malloc(host->gradient_bytes);
    if (!host->gradients)
        return FAIL("out of memory for %zu bytes of ready gradients", host->gradient_bytes);
    for (size_t offset = 0; offset < host->gradient_bytes; offset += pattern_bytes)
        memcpy(host->gradients + offset, pattern, pattern_bytes);
    return true;
}

static void close_cpu(processor *host)
{
    free(host->gradients);
}

/* By the thread's own clock, so that sharing the core with a worker makes it take longer, as real work would. */
static void spin(double seconds)
{
    for (double end = seconds_on(CLOCK_THREAD_CPUTIME_ID) + seconds; seconds_on(CLOCK_THREAD_CPUTIME_ID) < end;)
        continue;
}

static bool compute(processor *host, double seconds)
{
    time_t whole = (time_t)seconds;
    if (host->spins)
        spin(seconds);
    else
        nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
    return true;
}

static bool copy(processor *host, void *to, const void *from, size_t bytes)
{
    (void)host;
    memcpy(to, from, bytes);
    return true;
}

static bool finish(processor *host)
{
    (void)host;
    return true;
}

static bool device_bytes(processor *host, int64_t *bytes)
{
    (void)host;
    *bytes = 0;
    return true;
}

const processor_calls processor_cpu = {open_cpu, close_cpu, compute, copy, finish, device_bytes};
