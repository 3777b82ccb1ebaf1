/* Signals that ask a run to save and stop. */
#ifndef GPT_STOP_REQUEST_H
#define GPT_STOP_REQUEST_H

#include <stdbool.h>

/* SIGUSR1. */
void stop_request_listen(void);

/* SIGINT and SIGTERM too. A launcher follows those two with SIGKILL, too soon for a save. */
void stop_request_listen_alone(void);

/* Whether this process has had one. */
bool stop_request_has_come(void);

#endif
