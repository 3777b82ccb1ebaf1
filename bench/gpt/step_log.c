#include "step_log.h"

#include "bench/failure.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LINE_START "{\"step\": "

static bool cannot_write(const step_log *log)
{
    return FAIL("cannot write --log %s: %s", log->path, strerror(errno));
}

bool step_log_open(const char *path, step_log *log)
{
    *log = (step_log){.path = path, .file = fopen(path, "wx")};
    log->is_new = log->file != NULL;
    if (!log->file)
        log->file = fopen(path, "a");
    return log->file || cannot_write(log);
}

/* A pipe or a terminal has nothing to keep, forget or put on disk. */
static bool has_contents(const step_log *log)
{
    struct stat status;
    return log->file && fstat(fileno(log->file), &status) == 0 && S_ISREG(status.st_mode);
}

/* 0 for a line that is not a step's, or was cut short. */
static int64_t step_of_line(const char *line)
{
    bool is_whole = strncmp(line, LINE_START, strlen(LINE_START)) == 0 && strstr(line, "}\n");
    return is_whole ? strtoll(line + strlen(LINE_START), NULL, 10) : 0;
}

bool step_log_resume(step_log *log, int64_t step)
{
    if (!has_contents(log))
        return true;
    FILE *file = fopen(log->path, "r");
    if (!file)
        return FAIL("cannot read --log %s: %s", log->path, strerror(errno));
    int64_t kept_lines = 0;
    for (char line[256]; fgets(line, sizeof line, file) && step_of_line(line) > 0 && step_of_line(line) <= step;) {
        log->kept_bytes += (long)strlen(line);
        kept_lines++;
    }
    bool is_read = !ferror(file) || FAIL("cannot read --log %s: %s", log->path, strerror(errno));
    fclose(file);
    if (is_read && kept_lines != step)
        printf("log     %s has %" PRId64 " of the %" PRId64 " steps so far\n", log->path, kept_lines, step);
    return is_read;
}

static void write_number(FILE *file, const char *key, double value)
{
    if (isfinite(value))
        fprintf(file, ", \"%s\": %.9g", key, value);
    else
        fprintf(file, ", \"%s\": null", key);
}

bool step_log_write(step_log *log, const step_record *record)
{
    if (!log->file)
        return true;
    if (!log->has_lines && has_contents(log) && ftruncate(fileno(log->file), log->kept_bytes) != 0)
        return cannot_write(log);
    log->has_lines = true;

    fprintf(log->file, LINE_START "%" PRId64, record->step);
    write_number(log->file, "loss", record->loss);
    write_number(log->file, "lr", record->lr);
    write_number(log->file, "grad_norm", record->grad_norm);
    write_number(log->file, "tokens_per_second", record->tokens_per_second);
    fputs("}\n", log->file);
    return (fflush(log->file) == 0 && !ferror(log->file)) || cannot_write(log);
}

bool step_log_sync(const step_log *log)
{
    return !has_contents(log) || fsync(fileno(log->file)) == 0 || cannot_write(log);
}

void step_log_close(step_log *log)
{
    if (log->file)
        fclose(log->file);
    if (log->is_new && !log->has_lines)
        unlink(log->path);
}
