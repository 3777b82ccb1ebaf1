replay_deps = [main_dep, internal_dep]
replay = static_library('fuzz-replay', 'subject.c', 'target.c', 'test_seeds.c', dependencies: [suite_dep, internal_dep])
foreach reader : ['config', 'manifest', 'safetensors']
  test('fuzz-seeds-' + reader, executable('test_' + reader, reader + '.c', link_with: replay, dependencies: replay_deps),
    env: {'SEEDS': 'seeds' / reader / '*'}, workdir: meson.current_source_dir(), suite: 'fuzz', timeout: 300)
endforeach
