library_sources += files(
  'buffer.c',
  'encoding.c',
  'json_text.c',
  'safe_json.c',
  'safe_json_parser.c',
)
