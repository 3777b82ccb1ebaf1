line_example = executable('line', 'line.c', dependencies: zero_engine_dep)
trainer_before = executable('before', 'trainer/before.c', 'trainer/model.c', dependencies: math_dep)
trainer_after = executable('after', 'trainer/after.c', 'trainer/model.c', dependencies: [zero_engine_dep, math_dep])

if not cuda_dep.found()
  subdir_done()
endif
cublas = cc.find_library('cublas', dirs: cuda_folders, required: false)
if not cublas.found() or not cc.has_header('cublas_v2.h', args: cuda_args)
  subdir_done()
endif

mlp_object = custom_target(input: 'mlp.cu', output: 'mlp.o', depfile: 'mlp.d', command: [
  nvcc, '-c', '@INPUT@', '-o', '@OUTPUT@', '-MD', '-MF', '@DEPFILE@', '-O2', nvcc_warnings,
  '-I' + meson.project_source_root() / 'include', '-Xcompiler=-fPIC,-Wall,-Wextra,-Wno-missing-field-initializers',
  # Code for sm_80 runs on every 8.x, and each further architecture is another pass of the compiler.
  '-gencode=arch=compute_80,code=sm_80', '-gencode=arch=compute_90,code=[sm_90,compute_90]',
])
mlp = executable('mlp', mlp_object, dependencies: [zero_engine_dep, cuda_dep, cublas, math_dep], link_language: 'c')

foreach flags : [[], ['overlap'], ['offload'], ['offload', 'overlap'], ['offload', 'overlap', 'delayed']]
  arguments = ['--width=512', '--batch=256']
  foreach flag : flags
    arguments += '--' + flag
  endforeach
  test('-'.join(['gpu-example'] + flags), mlp, args: arguments, suite: ['gpu', 'gpu-example'], timeout: 120)
endforeach

test('example-without-a-gpu', find_program('sh'),
  args: ['-c', 'said=$("$0" 2>&1); status=$?; echo "$said"; [ $status = 1 ] && echo "$said" | grep -q "found no GPU"', mlp],
  # Hides the GPUs of a machine that has some. Their driver keeps its memory until the end.
  env: {'CUDA_VISIBLE_DEVICES': '-1', 'ASAN_OPTIONS': 'detect_leaks=0'},
  suite: 'programs',
  # cuBLAS is over 500 MiB to load from a cold disk.
  timeout: 300,
)
