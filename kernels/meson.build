if host_machine.cpu_family() != 'x86_64'
  error('The kernels are written for x86-64.')
endif

library_sources += files('exact_sum.c', 'kernels.c')

# Every weight of a checkpoint passes through these loops, which -O2 leaves scalar.
library_parts += static_library('kernels-convert', 'convert.c',
  c_args: '-ftree-vectorize',
  include_directories: internal_includes,
  pic: true,
)

# Only these files may use wider instructions than every x86-64 CPU has.
instruction_sets = {'scalar': [], 'avx2': ['-mavx2', '-mf16c'], 'avx512': ['-mavx512f']}
foreach name, flags : instruction_sets
  library_parts += static_library('kernels-' + name, name + '.c',
    c_args: flags + ['-fno-math-errno'],
    include_directories: internal_includes,
    pic: true,
  )
endforeach

if cuda_dep.found()
  architectures = []
  foreach number : ['80', '86', '90']
    architectures += '-gencode=arch=compute_@0@,code=sm_@0@'.format(number)
  endforeach
  # Not Meson's own CUDA language, which does not rebuild a file when its headers change.
  gpu_kernels = custom_target(input: 'gpu.cu', output: 'gpu.o', depfile: 'gpu.d', command: [
    nvcc, '-c', '@INPUT@', '-o', '@OUTPUT@', '-MD', '-MF', '@DEPFILE@', '-O3', '-lineinfo', nvcc_warnings,
    '-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'include',
    '-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics', architectures, '-gencode=arch=compute_90,code=compute_90',
    # The CPU's arithmetic: every operation rounded by itself, and denormals as zero.
    '-fmad=false', '-ftz=true', '-prec-div=true', '-prec-sqrt=true',
  ])
endif
