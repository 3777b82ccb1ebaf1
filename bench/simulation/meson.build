benchmark_programs += executable('bench-simulation', 'main.c', spread_source, dependencies: [double_dep, models_dep])
benchmark('simulation', benchmark_programs[-1], timeout: 600, verbose: true)
