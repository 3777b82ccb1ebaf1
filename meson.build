project('zero-engine', 'c',
  version: '0.1.0',
  meson_version: '>=1.0.0',
  default_options: ['c_std=c11', 'warning_level=3', 'werror=true', 'optimization=2', 'debug=true'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DZERO_ENGINE_VERSION="@0@"'.format(meson.project_version()),
  # A fused multiply-add rounds once where the scalar kernel rounds twice.
  '-ffp-contract=off',
  '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla',
  language: 'c',
)

math_dep = cc.find_library('m')
threads_dep = dependency('threads')
jansson_dep = dependency('jansson', version: '>=2.14')
hwloc_dep = dependency('hwloc', version: '>=2.1', include_type: 'system')
xxhash_dep = dependency('libxxhash')
numa_dep = dependency('numa')
mpi_dep = dependency('ompi-c', required: get_option('mpi'), include_type: 'system')
library_deps = [math_dep, threads_dep, jansson_dep, xxhash_dep, hwloc_dep, numa_dep, mpi_dep]

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
cuda_dep = dependency('', required: false)
nccl_dep = dependency('', required: false)
if nvcc.found()
  # Toolkits keep their files beside nvcc's folder, and distributions in the compiler's own paths.
  fs = import('fs')
  cuda_root = fs.parent(fs.parent(run_command('realpath', nvcc.full_path(), check: true).stdout().strip()))
  cuda_folders = [cuda_root / 'lib64', cuda_root / 'lib']
  cuda_args = cuda_root == '/usr' ? [] : ['-isystem', cuda_root / 'include']
  # Static, so that the library loads where there is no CUDA.
  cudart = cc.find_library('cudart_static', dirs: cuda_folders, required: get_option('cuda'))
  if cudart.found()
    cuda_dep = declare_dependency(compile_args: cuda_args,
      dependencies: [cudart, threads_dep, cc.find_library('dl'), cc.find_library('rt'), cc.find_library('stdc++')])
  endif
endif
if get_option('nccl').require(cuda_dep.found(), error_message: 'NCCL needs the cuda feature').allowed()
  nccl_library = cc.find_library('nccl', dirs: cuda_folders, required: get_option('nccl'))
  if nccl_library.found() and cc.has_header_symbol('nccl.h', 'ncclCommFinalize', args: cuda_args, required: get_option('nccl'))
    nccl_dep = nccl_library
  endif
endif

public_includes = include_directories('include')
internal_includes = [public_includes, include_directories('.')]

library_sources = []
library_parts = []
library_args = []
subdir('kernels')
subdir('offload')
subdir('zero')
subdir('engine')

# All but the GPU back ends, which the tests also build against their double.
library_parts += static_library('core', library_sources,
  c_args: library_args,
  include_directories: internal_includes,
  dependencies: library_deps,
  pic: true,
)
core_dep = declare_dependency(link_whole: library_parts, include_directories: internal_includes, dependencies: library_deps)

gpu_sources = [gpu_choice]
gpu_args = []
if cuda_dep.found()
  gpu_sources += [cuda_sources, gpu_kernels]
  gpu_args += '-DHAVE_CUDA'
endif
if nccl_dep.found()
  gpu_sources += nccl_sources
  gpu_args += '-DHAVE_NCCL'
endif
library_deps += [cuda_dep, nccl_dep]

libzero_engine = both_libraries('zero-engine', gpu_sources,
  c_args: gpu_args,
  include_directories: internal_includes,
  dependencies: library_deps,
  link_whole: library_parts,
  # The handler that ends MPI at exit must outlive a dlclose.
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'engine/exports.map', '-Wl,-z,nodelete'],
  link_depends: 'engine/exports.map',
  version: meson.project_version(),
  install: true,
  install_rpath: nccl_dep.found() ? ':'.join(cuda_folders) : '',
)
install_headers('include/zero-engine/engine.h', 'include/zero-engine/world.h', subdir: 'zero-engine')
import('pkgconfig').generate(libzero_engine,
  description: 'ZeRO-sharded optimizer state and gradients for a C training loop',
  subdirs: ['.', 'zero-engine'],
)

# What a host sees, and what the tests and the kernel benchmark see.
zero_engine_dep = declare_dependency(link_with: libzero_engine.get_shared_lib(), include_directories: public_includes)
internal_dep = declare_dependency(
  link_with: libzero_engine.get_static_lib(),
  include_directories: internal_includes,
  dependencies: library_deps,
)

# Installed programs find the library under any prefix, without ldconfig.
program_rpath = get_option('prefix') / get_option('libdir')

subdir('engine/cli')
subdir('bench')
subdir('docs/examples')
subdir('tests')
if is_variable('double_dep')
  subdir('bench/simulation')
endif

summary({'MPI': mpi_dep.found(), 'CUDA': cuda_dep.found(), 'NCCL': nccl_dep.found()}, bool_yn: true)
