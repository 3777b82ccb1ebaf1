subdir('checkpoint')
subdir('config')
subdir('files')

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
  'json_parser.c',
  'json_text.c',
  'log.c',
  'loss_scale.c',
  'machine.c',
  'optimizer.c',
  'options.c',
  'params.c',
  'query.c',
  'read_write.c',
  'roll_call.c',
  'schedule.c',
  'sized.c',
  'step.c',
  'text_stream.c',
  'timeline_file.c',
  'world.c',
  'world_reduce.c',
)

gpu_choice = files('gpu.c')
