library_sources += files(
  'cgroup.c',
  'device_cpu.c',
  'host_memory.c',
  'placement.c', 'shared_memory.c',
  'thread.c',
  'timeline.c',
  'topology.c',
  'workers.c',
)

cuda_sources = files('device_cuda.c')
