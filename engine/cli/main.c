#include "commands.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const cli_command *const commands[] = {&command_check, &command_plan, &command_topology, &command_inspect,
                                              &command_export};

enum { COMMAND_COUNT = sizeof commands / sizeof commands[0] };

static void print_usage(FILE *stream)
{
    fputs("usage: zero-engine COMMAND [OPTION]...\n       zero-engine --help | --version\n\n", stream);
    for (int i = 0; i < COMMAND_COUNT; i++)
        fprintf(stream, "  %-10s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\nEach command has its own --help.\n", stream);
}

int main(int argc, char **argv)
{
    const char *word = argc > 1 ? argv[1] : "";
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(word, "--version") == 0) {
        puts("zero-engine " ZERO_ENGINE_VERSION);
        return EXIT_SUCCESS;
    }
    for (int i = 0; i < COMMAND_COUNT; i++)
        if (strcmp(word, commands[i]->name) == 0)
            return arguments_run(commands[i], argc - 1, argv + 1);
    if (argc > 1)
        fprintf(stderr, "zero-engine: there is no command \"%s\"\n", word);
    print_usage(stderr);
    return EXIT_USAGE;
}
