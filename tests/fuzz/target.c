#include "tests/fuzz/target.h"

#include "engine/text/safe_json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Noreturn void target_give_up(const char *promise)
{
    fprintf(stderr, "broken: %s\nlast error: %s\n", promise, engine_last_error());
    abort();
}

static void take_line(void *context, engine_log_level level, const char *message)
{
    (void)context, (void)level;
    REQUIRE(*message && !strchr(message, '\n'));
}

static void require_jansson_to_agree(const char *text, size_t size)
{
    json_fault fault;
    json_t *own = safe_json_parse(text, size, &fault);
    json_t *theirs = own ? json_loadb(text, size, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL) : NULL;
    REQUIRE(own ? json_equal(own, theirs) : fault.kind != JSON_OUT_OF_MEMORY && fault.offset <= size);
    json_decref(own);
    json_decref(theirs);
}

bool target_run(const uint8_t *data, size_t size)
{
    engine_set_log(ENGINE_LOG_NOTE, take_line, NULL);
    require_jansson_to_agree((const char *)data, size);
    return target_accepts(data, size);
}
