/* Ends a failed run with one message and no hang, however many ranks there are and whichever of them failed. */
#ifndef BENCH_FAILURE_H
#define BENCH_FAILURE_H

#include <stdbool.h>

/* Keeps the message for failure_report. */
__attribute__((format(printf, 1, 2))) void failure_record(const char *format, ...);

#define FAIL(...) (failure_record(__VA_ARGS__), false)

/* For calls to the library, in a function that returns false when it fails. */
#define REQUIRE(success)                            \
    do {                                            \
        if (!(success))                             \
            return FAIL("%s", engine_last_error()); \
    } while (0)
#define TRY(call) REQUIRE((call) == ENGINE_OK)

/* Records why getopt_long gave this verdict, ':' or '?', on a word. Flags' own values must lie above 255. */
bool failure_refuse_flag(int verdict, const char *word);

/* Prints the message. With several ranks it also ends the process, and so the job. */
void failure_report(const char *program, int rank, int rank_count);

#endif
