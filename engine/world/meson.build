library_sources += files(
  'main_first.c',
  'place.c',
  'reduce.c',
  'transfer.c',
  'world.c',
)
