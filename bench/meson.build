spread_source = files('spread.c')

subdir('checkpoint')
subdir('gpt')
subdir('gpu')
subdir('update')
