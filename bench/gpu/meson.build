# The tests build these too, against their double of CUDA.
gpu_bench_sources = files('comparison.c', 'main.c', 'overlap.c', 'trainer.c', 'transfers.c', 'update.c')
gpu_bench_sources += spread_source
gpu_bench_double_compute = files('compute_double.c')

if cuda_dep.found()
  spin_kernel = custom_target(input: 'compute_cuda.cu', output: 'compute_cuda.o', depfile: 'compute_cuda.d', command: [
    nvcc, '-c', '@INPUT@', '-o', '@OUTPUT@', '-MD', '-MF', '@DEPFILE@', '-O2', nvcc_warnings,
    '-I' + meson.project_source_root(), '-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics',
    '-gencode=arch=compute_80,code=sm_80', '-gencode=arch=compute_90,code=[sm_90,compute_90]',
  ])
  # Not a Meson benchmark, since those must pass on a machine with no GPU.
  benchmark_programs += executable('bench-gpu', gpu_bench_sources, spin_kernel, dependencies: internal_dep)
endif
