subdir('checkpoint')
subdir('config')
subdir('files')
subdir('sampler')
subdir('text')
subdir('world')

library_sources += files(
  'advice.c',
  'agreement.c',
  'backward.c',
  'destroy.c',
  'error.c',
  'factors.c',
  'file_calls.c',
  'initialize.c',
  'instance.c',
  'log.c',
  'loss_scale.c',
  'machine.c',
  'optimizer.c',
  'options.c',
  'params.c',
  'planning.c',
  'query.c',
  'read_write.c',
  'roll_call.c',
  'schedule.c',
  'sized.c',
  'step.c',
  'timeline_file.c',
)

gpu_choice = files('gpu.c')
