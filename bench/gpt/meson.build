openblas_dep = dependency('openblas', required: gpt_feature, include_type: 'system')
if not openblas_dep.found()
  subdir_done()
endif

gpt_model_dep = declare_dependency(
  link_with: static_library('gpt-model', 'layers.c', 'model.c', 'precision.c', 'sample.c', 'tensors.c',
    include_directories: [public_includes, include_directories('../..')],
    dependencies: [openblas_dep, math_dep],
    # What it takes to vectorize the loops. The OpenMP pragmas only allow sums in another order, and start no threads.
    c_args: ['-fopenmp-simd', '-fno-math-errno', '-fno-trapping-math', cc.get_supported_arguments('-Wno-pass-failed')],
    override_options: get_option('optimization') == '2' ? ['optimization=3'] : [],
  ),
  include_directories: public_includes,
  dependencies: [openblas_dep, math_dep],
)

zero_engine_gpt = executable('zero-engine-gpt',
  'config.c', 'embedded_text.c', 'main.c', 'options.c', 'outputs.c', 'recipe.c', 'report.c', 'step_log.c',
  'stop_request.c', 'stored_shape.c', 'text.c', 'train.c', 'workspace.c',
  dependencies: [zero_engine_dep, overrides_dep, failure_dep, gpt_model_dep, xxhash_dep],
  install: true,
  install_rpath: program_rpath,
)
