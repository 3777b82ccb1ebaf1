benchmark('simulation',
  executable('bench-simulation', 'main.c', '../update/shapes.c', spread_source, dependencies: double_dep),
  timeout: 600, verbose: true)
