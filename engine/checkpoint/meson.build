library_sources += files(
  'directory.c',
  'export.c',
  'inspect.c',
  'load.c',
  'manifest_read.c',
  'manifest_write.c',
  'reader.c',
  'save.c',
  'saver.c',
  'share.c',
)
