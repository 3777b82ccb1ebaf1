library_sources += files(
  'directory.c',
  'load.c',
  'manifest_read.c',
  'manifest_write.c',
  'offline.c',
  'reader.c',
  'save.c',
  'saver.c',
  'share.c',
)
