/* The ranks of MPI_COMM_WORLD or of a host's communicator, on a communicator of the engine's own. */
#ifndef ZERO_COMMUNICATOR_MPI_H
#define ZERO_COMMUNICATOR_MPI_H

#include "zero/communicator.h"
#include "zero/launcher.h"

bool communicator_mpi_is_running(void);

/* Starts MPI if the host has not, and then also ends it when the process exits. */
engine_status communicator_mpi_create(const launcher *launch, communicator **ranks);

engine_status communicator_mpi_create_from_host(int64_t handle, communicator **ranks);

#endif
