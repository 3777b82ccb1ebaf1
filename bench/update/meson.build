benchmark('update',
  executable('bench-update', 'backward.c', 'bare_loop.c', 'main.c', spread_source, dependencies: [internal_dep, models_dep]),
  timeout: 600, verbose: true)

benchmark('scaling',
  executable('bench-scaling', 'backward.c', 'scaling.c', spread_source,
    dependencies: [zero_engine_dep, models_dep, failure_dep]),
  timeout: 600, verbose: true)
