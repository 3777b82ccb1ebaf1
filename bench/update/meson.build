benchmark('update',
  executable('bench-update', 'backward.c', 'bare_loop.c', 'main.c', spread_source, dependencies: [internal_dep, models_dep]),
  timeout: 600, verbose: true)
