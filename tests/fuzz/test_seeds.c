/* Keeps a fuzz target building, and its seeds, which the pattern in SEEDS names, passing. */
#include "tests/fuzz/target.h"
#include "tests/support/suite.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

static void replay(const char *path)
{
    uint8_t bytes[4096];
    FILE *file = fopen(path, "rbe");
    ck_assert_ptr_nonnull(file);
    size_t count = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    ck_assert_uint_lt(count, sizeof bytes);
    bool is_bad = strstr(path, "/refused-");
    ck_assert_msg(target_run(bytes, count) != is_bad, "%s: %s", path, is_bad ? "accepted" : engine_last_error());
    for (size_t length = 0; length < count; length++)
        target_run(bytes, length);
}

START_TEST(a_seed_is_taken_or_refused_as_its_name_says_and_may_be_cut_off_anywhere)
{
    glob_t seeds;
    const char *pattern = getenv("SEEDS");
    ck_assert(pattern && glob(pattern, 0, NULL, &seeds) == 0);
    for (size_t i = 0; i < seeds.gl_pathc; i++)
        replay(seeds.gl_pathv[i]);
    globfree(&seeds);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("fuzz seeds");
    tcase_add_test(suite_add_case(suite, "seeds"),
                   a_seed_is_taken_or_refused_as_its_name_says_and_may_be_cut_off_anywhere);
    return suite;
}
