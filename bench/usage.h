/* --help and --version, for the benchmarks that are too small for getopt. */
#ifndef BENCH_USAGE_H
#define BENCH_USAGE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

/* Ends the program if either was asked for. */
static inline void usage_answer(int argc, char **argv, const char *program, const char *usage)
{
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            printf("%s  --help, --version\n", usage);
            exit(EXIT_SUCCESS);
        }
        if (strcmp(argv[i], "--version") == 0) {
            printf("%s %s\n", program, ZERO_ENGINE_VERSION);
            exit(EXIT_SUCCESS);
        }
    }
}

/* Also ends it on any other flag, and on more than `most_words` arguments. */
static inline void usage_check(int argc, char **argv, int most_words, const char *program, const char *usage)
{
    usage_answer(argc, argv, program, usage);
    for (int i = 1; i < argc; i++)
        if (i > most_words || *argv[i] == '-') {
            fprintf(stderr, "%s: it does not take \"%s\"\n%s", program, argv[i], usage);
            exit(EXIT_USAGE);
        }
}

#endif
