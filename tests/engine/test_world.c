/* world.h. Under mpirun and on one rank it is used as a host would; threads stand in for ranks otherwise. */
#include "engine/world.h"
#include "internal/sizes.h"
#include "tests/support/ranks.h"

#include <math.h>

static engine_status create(const engine_world_options *options, engine_world **world)
{
    bool are_threads = ranks_size() > 1 && !ranks_are_processes();
    return are_threads ? world_create(options, ranks_communicator(), world) : engine_world_create(options, world);
}

static engine_world *default_world(void)
{
    engine_world *world;
    assert_ok(create(NULL, &world));
    return world;
}

static bool is_last_rank(void)
{
    return ranks_rank() == ranks_size() - 1;
}

static void assert_world_works(engine_world *world)
{
    int32_t count = 1;
    assert_ok(engine_world_all_reduce(world, &count, 1, ENGINE_VALUE_INT32, ENGINE_SUM));
    ck_assert_int_eq(count, ranks_size());
}

RANK_TEST(a_world_asked_for_twice_has_the_same_ranks_and_outlives_the_first)
{
    engine_world *worlds[] = {default_world(), default_world()};
    for (size_t i = 0; i < LENGTH_OF(worlds); i++) {
        engine_world_state state = {.size = sizeof state, .rank = -1};
        assert_ok(engine_world_query(worlds[i], &state));
        ck_assert_int_eq(state.rank, ranks_rank());
        ck_assert_int_eq(state.world_size, ranks_size());
        assert_world_works(worlds[i]);
        engine_world_destroy(worlds[i]);
    }
}

/* Rank r has (r + 1) * unit and its negative. */
#define ASSERT_REDUCES(world, type, value_type, unit)                                                   \
    do {                                                                                                \
        type own = (unit) * (type)(ranks_rank() + 1), top = (unit) * (type)ranks_size();                \
        type sum = (top + (unit)) * (type)ranks_size() / 2;                                             \
        type expected[][2] = {[ENGINE_SUM] = {sum, -sum}, [ENGINE_MIN] = {unit, -top}, {top, -(unit)}}; \
        for (engine_reduction reduction = ENGINE_SUM; reduction <= ENGINE_MAX; reduction++) {           \
            type values[] = {own, -own, own};                                                           \
            assert_ok(engine_world_all_reduce(world, values, 2, value_type, reduction));                \
            ck_assert(values[0] == expected[reduction][0] && values[1] == expected[reduction][1]);      \
            ck_assert(values[2] == own);                                                                \
        }                                                                                               \
    } while (0)

RANK_TEST(every_type_has_its_sum_minimum_and_maximum)
{
    engine_world *world = default_world();
    ASSERT_REDUCES(world, int32_t, ENGINE_VALUE_INT32, 70001);
    ASSERT_REDUCES(world, int64_t, ENGINE_VALUE_INT64, (INT64_C(1) << 55) + 1);
    ASSERT_REDUCES(world, float, ENGINE_VALUE_FLOAT, 0.375F);
    ASSERT_REDUCES(world, double, ENGINE_VALUE_DOUBLE, 1 + 0x1p-40);
    assert_ok(engine_world_all_reduce(world, NULL, 0, ENGINE_VALUE_FLOAT, ENGINE_SUM));
    engine_world_destroy(world);
}

static float term(int rank, int index)
{
    return sinf((float)(index * 7 + rank)) * (float)(1 << (index + 5 * rank) % 20);
}

RANK_TEST(a_long_sum_has_the_bits_of_a_loop_over_the_ranks)
{
    enum { COUNT = WORLD_PIECE_BYTES + 3 };
    float values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = term(ranks_rank(), i);
    engine_world *world = default_world();
    assert_ok(engine_world_all_reduce(world, values, COUNT, ENGINE_VALUE_FLOAT, ENGINE_SUM));
    for (int i = 0; i < COUNT; i++) {
        float sum = 0;
        for (int rank = 0; rank < ranks_size(); rank++)
            sum += term(rank, i);
        assert_quietly(values[i] == sum, "value %d is %a, not %a", i, values[i], sum);
    }
    engine_world_destroy(world);
}

RANK_TEST(a_nan_on_any_rank_wins_and_integers_wrap)
{
    engine_world *world = default_world();
    for (engine_reduction reduction = ENGINE_SUM; reduction <= ENGINE_MAX; reduction++) {
        double values[] = {ranks_rank() == 0 ? NAN : 1, is_last_rank() ? NAN : 1};
        assert_ok(engine_world_all_reduce(world, values, 2, ENGINE_VALUE_DOUBLE, reduction));
        ck_assert(isnan(values[0]) && isnan(values[1]));
    }
    int64_t value = ranks_rank() == 0 ? INT64_MAX : 1;
    assert_ok(engine_world_all_reduce(world, &value, 1, ENGINE_VALUE_INT64, ENGINE_SUM));
    ck_assert_int_eq(value, ranks_size() == 1 ? INT64_MAX : INT64_MIN + (ranks_size() - 2));
    engine_world_destroy(world);
}

RANK_TEST(a_bad_argument_is_named_and_the_world_goes_on)
{
    engine_world *world = default_world();
    float value = 0;
    const engine_status bad = ENGINE_ERROR_ARGUMENT;
    assert_fails(engine_world_create(NULL, NULL), bad, "the place for the world is NULL");
    assert_fails(engine_world_query(NULL, &(engine_world_state){0}), bad, "the world is NULL");
    assert_fails(engine_world_query(world, &(engine_world_state){0}), bad, "engine_world_state.size is 0");
    assert_fails(engine_world_all_reduce(NULL, &value, 1, ENGINE_VALUE_FLOAT, ENGINE_SUM), bad, "the world is NULL");
    assert_fails(engine_world_all_reduce(world, NULL, 1, ENGINE_VALUE_FLOAT, ENGINE_SUM), bad, "values is NULL");
    assert_fails(engine_world_all_reduce(world, &value, -1, ENGINE_VALUE_FLOAT, ENGINE_SUM), bad, "count is -1");
    assert_fails(engine_world_all_reduce(world, &value, INT64_MAX, ENGINE_VALUE_FLOAT, ENGINE_SUM), bad, "count is 9");
    assert_fails(engine_world_all_reduce(world, &value, 1, (engine_value_type)4, ENGINE_SUM), bad, "type is 4");
    assert_fails(engine_world_all_reduce(world, &value, 1, ENGINE_VALUE_FLOAT, (engine_reduction)3), bad,
                 "reduction is 3");
    assert_world_works(world);
    engine_world_destroy(world);
    engine_world_destroy(NULL);
}

RANK_TEST(bad_options_on_one_rank_fail_on_all)
{
    engine_world_options options = {.size = sizeof options};
    if (is_last_rank())
        options.timeout_seconds = iteration ? NAN : -1;
    engine_world *world = NULL;
    assert_fails(create(&options, &world), is_last_rank() ? ENGINE_ERROR_ARGUMENT : ENGINE_ERROR_RANKS,
                 iteration ? "timeout_seconds is nan" : "timeout_seconds is -1");
    ck_assert_ptr_null(world);
}

/* The first is what the other ranks call. */
static const struct {
    int64_t count;
    engine_value_type type;
    engine_reduction reduction;
    const char *message;
} calls[] = {
    {2, ENGINE_VALUE_INT32, ENGINE_SUM, "while rank 0 called engine_world_all_reduce(sum of 2 int32)"},
    {0, ENGINE_VALUE_INT32, ENGINE_SUM, "(sum of 0 int32) while"},
    {2, ENGINE_VALUE_FLOAT, ENGINE_SUM, "(sum of 2 float) while"},
    {2, ENGINE_VALUE_INT32, ENGINE_MAX, "(max of 2 int32) while"},
};

RANK_TEST(ranks_that_differ_are_all_told_both_calls_and_keep_their_values)
{
    engine_world *world = default_world();
    int32_t values[] = {5, 6};
    int own = is_last_rank() ? iteration : 0;
    assert_fails(engine_world_all_reduce(world, values, calls[own].count, calls[own].type, calls[own].reduction),
                 ENGINE_ERROR_RANKS, calls[iteration].message);
    assert_contains(engine_last_error(), calls[0].message);
    ck_assert(values[0] == 5 && values[1] == 6);
    assert_world_works(world);
    engine_world_destroy(world);
}

RANK_TEST(a_rank_that_leaves_is_an_error_for_the_others)
{
    engine_world *world = default_world();
    for (int call = 0; call < 2 && !is_last_rank(); call++)
        ck_assert_int_eq(engine_world_all_reduce(world, NULL, 0, ENGINE_VALUE_INT32, ENGINE_SUM), ENGINE_ERROR_RANKS);
    engine_world_destroy(world);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("world");
    TCase *tests = suite_add_case(suite, "world");
    tcase_add_test(tests, a_world_asked_for_twice_has_the_same_ranks_and_outlives_the_first);
    tcase_add_test(tests, every_type_has_its_sum_minimum_and_maximum);
    tcase_add_test(tests, a_long_sum_has_the_bits_of_a_loop_over_the_ranks);
    tcase_add_test(tests, a_nan_on_any_rank_wins_and_integers_wrap);
    tcase_add_test(tests, a_bad_argument_is_named_and_the_world_goes_on);
    tcase_add_loop_test(tests, bad_options_on_one_rank_fail_on_all, 0, 2);
    if (ranks_size() > 1) {
        tcase_add_loop_test(tests, ranks_that_differ_are_all_told_both_calls_and_keep_their_values, 1,
                            LENGTH_OF(calls));
        tcase_add_test(tests, a_rank_that_leaves_is_an_error_for_the_others);
    }
    return suite;
}
