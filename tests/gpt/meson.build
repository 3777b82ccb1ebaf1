if not openblas_dep.found()
  subdir_done()
endif

test('gpt-model',
  executable('test-gpt-model', 'test_model.c', 'reference.c', dependencies: [main_dep, gpt_model_dep]),
  suite: 'gpt',
  timeout: 300,
)
test('gpt-sample',
  executable('test-gpt-sample', 'test_sample.c', dependencies: [main_dep, gpt_model_dep]),
  suite: 'gpt',
)

gpt_env = {
  'GPT_PROGRAM': zero_engine_gpt.full_path(),
  'GPT_SHAKESPEARE': shared_folder / 'data' / 'tinyshakespeare.txt',
}
gpt_ranks_env = gpt_env
if mpi_dep.found()
  gpt_ranks_env += mpi_env + {'GPT_LAUNCHER': '\n'.join([mpirun.full_path()] + mpirun_args)}
endif

foreach name : ['program', 'inputs', 'resume']
  program = executable('test-gpt-' + name, 'test_' + name + '.c', 'program.c', dependencies: [main_dep, jansson_dep])
  test('gpt-' + name, program, env: gpt_env, depends: zero_engine_gpt, suite: 'gpt', timeout: 300)
  if mpi_dep.found()
    test('gpt-' + name + '-ranks', program,
      env: gpt_ranks_env + {'CK_RUN_CASE': 'several ranks'},
      depends: zero_engine_gpt,
      suite: 'gpt',
      timeout: 300,
    )
  endif
endforeach

test('gpt-shakespeare',
  executable('test-gpt-shakespeare', 'test_shakespeare.c', 'program.c', dependencies: [main_dep, jansson_dep]),
  env: gpt_ranks_env,
  depends: zero_engine_gpt,
  suite: ['gpt', 'slow'],
  is_parallel: false,
  timeout: 300,
)
