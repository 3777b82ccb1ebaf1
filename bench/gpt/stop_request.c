#include "stop_request.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

/* Atomic, since the handler may run on one of OpenBLAS's or MPI's threads. */
static atomic_bool has_come;

static void take_note(int signal_number)
{
    (void)signal_number;
    has_come = true;
}

static void listen_to(int signal_number, int flags)
{
    struct sigaction action = {.sa_handler = take_note, .sa_flags = SA_RESTART | flags};
    sigemptyset(&action.sa_mask);
    sigaction(signal_number, &action, NULL);
}

void stop_request_listen(void)
{
    listen_to(SIGUSR1, 0);
}

void stop_request_listen_alone(void)
{
    /* A second Ctrl-C ends the process at once. A second SIGTERM must not: `timeout` sends two. */
    listen_to(SIGINT, (int)SA_RESETHAND);
    listen_to(SIGTERM, 0);
}

bool stop_request_has_come(void)
{
    return has_come;
}
