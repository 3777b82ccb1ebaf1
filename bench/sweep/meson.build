chart_dep = declare_dependency(
  sources: files('canvas.c', 'chart.c', 'chart_layout.c', 'results.c', 'scale.c', 'setting.c'),
  dependencies: [jansson_dep, math_dep],
)

# The tests build these too, against their double of CUDA.
sweep_dep = declare_dependency(
  sources: [spread_source, resident_source, files(
    'bench.c', 'caption.c', 'main.c', 'measure.c', 'options.c', 'processor.c', 'processor_cpu.c', 'report_json.c',
    'report_table.c', 'selection.c', 'step.c',
  )],
  dependencies: [chart_dep, failure_dep, models_dep, overrides_dep, math_dep],
)
sweep_cuda_dep = declare_dependency(sources: files('processor_cuda.c'), compile_args: '-DHAVE_CUDA')

zero_engine_bench = executable('zero-engine-bench', cuda_dep.found() ? spin_kernel : [],
  dependencies: [zero_engine_dep, sweep_dep, cuda_dep.found() ? [sweep_cuda_dep, cuda_dep] : []],
  install: true,
  install_rpath: program_rpath,
)
