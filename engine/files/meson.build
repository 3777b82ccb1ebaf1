library_sources += files(
  'file.c',
  'json_values.c',
  'overflows.c',
  'safetensors.c',
  'shape.c',
  'weights_export.c',
  'weights_file.c',
  'weights_import.c',
)
