benchmark('simulation',
  executable('bench-simulation', 'main.c', spread_source, dependencies: [double_dep, models_dep]),
  timeout: 600, verbose: true)
