library_sources += files(
  'commons.c',
  'communicator.c',
  'communicator_self.c',
  'fields.c',
  'fields_local.c',
  'gradients.c',
  'holdings.c',
  'job_queue.c',
  'launcher.c',
  'partition.c',
  'plan.c',
  'reduction.c',
  'shard.c',
  'sums.c',
  'update.c',
)

if mpi_dep.found()
  library_args += '-DHAVE_MPI'
  library_sources += files('communicator_mpi.c', 'mpi_session.c')
endif

nccl_sources = files('communicator_nccl.c')
