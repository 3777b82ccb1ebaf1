/* The library's JSON parser, held against jansson's. */
#include "engine/text/safe_json.h"
#include "internal/sizes.h"
#include "tests/support/suite.h"

#include <stdlib.h>

static const char *const samples[] = {
    "{\"a\": [1, -0, -0.0, 0.5e-3, 1E+308, 1e-400, true, false, null], \"b\": {\"\": {}, \"a\": []}, \"c\": \"\"}",
    "[9223372036854775807, -9223372036854775808, 10, 2.5]\r\n\t",
    "{\"\\u0061\\n\\\"\\\\\\/\\b\\f\\r\\t\": \"\\ud83d\\uDE00 \\u00e9\\uffff\\u0001\", \"k\": {\"k\": 0}}",
    "\"\xC2\x80 \xE0\xA0\x80 \xED\x9F\xBF \xF0\x90\x80\x80 \xF4\x8F\xBF\xBF \x7F\"",
    "-12.75e1",
};

/* On a copy with no byte to spare, where a sanitizer sees a read past the end. Gives whether the text is valid. */
static bool assert_read_alike(const char *text, size_t length)
{
    char *copy = malloc(length + !length);
    json_fault fault;
    json_t *actual = safe_json_parse(memcpy(copy, text, length), length, &fault);
    /* jansson passes over a zero byte that follows a number or a word. */
    json_t *expected =
        memchr(text, 0, length) ? NULL : json_loadb(text, length, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL);
    char *actual_text = safe_json_print(actual, JSON_ENCODE_ANY),
         *expected_text = json_dumps(expected, JSON_ENCODE_ANY);
    bool is_valid = expected;
    assert_quietly(is_valid ? actual_text && strcmp(actual_text, expected_text) == 0
                            : !actual && fault.kind != JSON_OUT_OF_MEMORY,
                   "%.*s", (int)length, text);
    free(expected_text);
    free(actual_text);
    json_decref(expected);
    json_decref(actual);
    free(copy);
    return is_valid;
}

START_TEST(a_text_that_is_cut_or_has_any_byte_changed_is_read_as_jansson_reads_it)
{
    char text[256];
    size_t length = strlen(samples[_i]);
    ck_assert(assert_read_alike(samples[_i], length));
    for (size_t at = 0; at < length; at++) {
        assert_read_alike(samples[_i], at);
        memcpy(text, samples[_i], length);
        for (int byte = 0; byte < 256; byte++) {
            text[at] = (char)byte;
            assert_read_alike(text, length);
        }
    }
}
END_TEST

START_TEST(deep_nesting_is_refused_before_the_stack_runs_out)
{
    static char text[1 << 20];
    json_fault fault;
    ck_assert_ptr_null(safe_json_parse(memset(text, '[', sizeof text), sizeof text, &fault));
    assert_contains(fault.reason, "nested too deeply");
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("JSON text");
    TCase *tests = suite_add_case(suite, "JSON text");
    tcase_add_loop_test(tests, a_text_that_is_cut_or_has_any_byte_changed_is_read_as_jansson_reads_it, 0,
                        LENGTH_OF(samples));
    tcase_add_test(tests, deep_nesting_is_refused_before_the_stack_runs_out);
    return suite;
}
