/* The commands of the zero-engine program. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "arguments.h"

extern const cli_command command_check, command_export, command_inspect, command_plan, command_topology;

#endif
