/* Signals that ask a run to save and stop. */
#ifndef GPT_STOP_REQUEST_H
#define GPT_STOP_REQUEST_H

#include <stdbool.h>

/* SIGUSR1, and for a lone process SIGINT and SIGTERM. A launcher follows those two with SIGKILL, too soon for a save.
 */
void stop_request_listen(bool is_alone);

/* Whether this process has had one. */
bool stop_request_has_come(void);

#endif
