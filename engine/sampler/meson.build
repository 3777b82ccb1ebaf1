library_sources += files(
  'dispatch.c',
  'permutation.c',
  'sampler.c',
)
