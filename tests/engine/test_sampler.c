/* sampler.h. */
#include "engine/world/world.h"
#include "internal/sizes.h"
#include "tests/engine/samplers.h"
#include "tests/support/numbers.h"

#include <stdlib.h>

enum { MOST_SAMPLES = 512 };

/* A rank's batches: from a sampler of its own, or dispatched from rank 0's. */
typedef struct {
    engine_world *world;
    engine_sampler *sampler;
    bool is_dispatched;
    int64_t received[MOST_SAMPLES];
} feed;

static feed feed_create(engine_sampler_options options, bool is_dispatched)
{
    feed data = {.world = ranks_world(), .is_dispatched = is_dispatched};
    if (!is_dispatched || ranks_rank() == 0)
        data.sampler = is_dispatched ? sampler_alone(options) : sampler_on(data.world, options);
    return data;
}

static void feed_destroy(feed *data)
{
    engine_sampler_destroy(data->sampler);
    engine_world_destroy(data->world);
}

static engine_batch feed_next(feed *data)
{
    engine_batch read = data->sampler ? next_batch(data->sampler) : (engine_batch){0}, own = {.size = sizeof own};
    if (!data->is_dispatched)
        return read;
    assert_ok(engine_dispatch(data->world, &read, read.indices, sizeof(int64_t), data->received, MOST_SAMPLES, &own));
    own.indices = data->received;
    return own;
}

typedef struct {
    int64_t indices[MOST_SAMPLES];
    int64_t count;
    engine_batch last;
} gathering;

/* What all ranks get from here to the epoch's end. */
static gathering gather_epoch(feed *data, int64_t epoch)
{
    gathering all = {0};
    for (; !all.last.flags; all.count += all.last.global_count) {
        all.last = feed_next(data);
        ck_assert_int_eq(all.last.epoch, epoch);
        ck_assert_int_le(all.count + all.last.global_count, MOST_SAMPLES);
        ck_assert_int_eq(all.last.count, (all.last.global_count + ranks_size() - 1 - ranks_rank()) / ranks_size());
        assert_ok(engine_world_all_gather(data->world, all.last.indices, all.last.count * 8, all.indices + all.count,
                                          all.last.global_count * 8, NULL));
    }
    return all;
}

static void assert_each_once(const int64_t *indices, int64_t count)
{
    bool *seen = calloc(count, sizeof *seen);
    for (int64_t i = 0; i < count; i++) {
        assert_quietly(indices[i] >= 0 && indices[i] < count && !seen[indices[i]], "place %d of %d", (int)i,
                       (int)count);
        seen[indices[i]] = true;
    }
    free(seen);
}

RANK_TEST(gathered_batches_count_up_or_hold_each_index_once)
{
    bool is_split = iteration & 1, is_dispatched = iteration & 2, is_shuffled = iteration & 4;
    engine_sampler_options options = {.sample_count = INT64_C(32) * ranks_size(),
                                      .batch_size = is_split ? 0 : 8,
                                      .global_batch_size = is_split ? 8 : 0,
                                      .flags = is_shuffled ? ENGINE_SHUFFLE : 0};
    feed data = feed_create(options, is_dispatched);
    gathering epochs[2];
    for (int epoch = 0; epoch < 2; epoch++) {
        epochs[epoch] = gather_epoch(&data, epoch);
        ck_assert_int_eq(epochs[epoch].count, options.sample_count);
        ck_assert_int_eq(epochs[epoch].last.global_count, is_split ? 8 : 8 * ranks_size());
        assert_each_once(epochs[epoch].indices, options.sample_count);
        int64_t in_place = 0;
        for (int64_t i = 0; i < options.sample_count; i++)
            in_place += epochs[epoch].indices[i] == i;
        ck_assert(is_shuffled ? in_place < 8 : in_place == options.sample_count);
    }
    ck_assert(is_shuffled == (memcmp(epochs[0].indices, epochs[1].indices, sizeof epochs[0].indices) != 0));
    feed_destroy(&data);
}

/* In global batches of 6. The padding of the last is given for each rank of 1, 2 and 3. */
static const struct {
    engine_tail tail;
    int64_t sample_count, dealt, padding[3][3];
} tails[] = {
    {ENGINE_TAIL_UNEVEN, 13, 13, {{0}}},
    {ENGINE_TAIL_DROP, 17, 12, {{0}}},
    {ENGINE_TAIL_DROP, 12, 12, {{0}}},
    {ENGINE_TAIL_PAD, 12, 12, {{0}}},
    {ENGINE_TAIL_PAD, 15, 18, {{3}, {0, 3}, {0, 1, 2}}},
    {ENGINE_TAIL_PAD, 2, 6, {{4}, {1, 3}, {0, 2, 2}}},
};

RANK_TEST(a_tail_is_left_uneven_dropped_or_padded_from_the_start)
{
    int row = iteration / 2;
    engine_sampler_options options = {
        .sample_count = tails[row].sample_count, .global_batch_size = 6, .tail = tails[row].tail};
    feed data = feed_create(options, iteration % 2);
    for (int epoch = 0; epoch < 2; epoch++) {
        gathering all = gather_epoch(&data, epoch);
        ck_assert_int_eq(all.count, tails[row].dealt);
        ck_assert_int_eq(all.last.padding, tails[row].padding[ranks_size() - 1][ranks_rank()]);
        for (int64_t i = 0; i < all.count; i++)
            ck_assert_int_eq(all.indices[i], i % options.sample_count);
    }
    feed_destroy(&data);
}

RANK_TEST(any_position_of_one_rank_resumes_on_other_ranks_and_batches)
{
    engine_sampler_options options = {.sample_count = 23, .global_batch_size = 1, .seed = 9, .flags = ENGINE_SHUFFLE};
    engine_sampler *before = sampler_alone(options);
    engine_sampler_position positions[46];
    int64_t order[46];
    for (int i = 0; i < 46; i++) {
        assert_ok(engine_sampler_tell(before, &positions[i]));
        order[i] = next_batch(before).indices[0];
    }
    engine_sampler_destroy(before);

    options.global_batch_size = 5;
    feed data = feed_create(options, false);
    for (int i = 45; i >= 0; i--) {
        assert_ok(engine_sampler_seek(data.sampler, positions[i]));
        gathering rest = gather_epoch(&data, i / 23);
        ck_assert_int_eq(rest.count, 23 - i % 23);
        ck_assert_mem_eq(rest.indices, order + i, rest.count * sizeof *order);
    }
    feed_destroy(&data);
}

RANK_TEST(a_stream_is_dispatched_to_its_end_and_a_failed_read_reaches_all)
{
    enum { RECORD = WORLD_PIECE_BYTES + 7, MOST = 5 };
    engine_world *world = ranks_world();
    unsigned char records[MOST * RECORD], own[MOST * RECORD], all[MOST * RECORD];
    for (size_t i = 0; i < sizeof records; i++)
        records[i] = (unsigned char)random_mix(i);
    engine_batch batch = {.size = sizeof batch}, whole = {.size = sizeof whole};
    bool reads = ranks_rank() == 0;
    for (whole.count = MOST; whole.count >= 0; whole.count--) {
        assert_ok(engine_dispatch(world, reads ? &whole : NULL, reads ? records : NULL, RECORD, own, MOST, &batch));
        ck_assert_int_eq(batch.global_count, whole.count);
        memset(all, 0, sizeof all);
        assert_ok(engine_world_all_gather(world, own, batch.count * RECORD, all, whole.count * RECORD, NULL));
        ck_assert_mem_eq(all, records, whole.count * RECORD);
    }
    ck_assert_int_eq(batch.count, 0);

    engine_status refusal = reads ? ENGINE_ERROR_ARGUMENT : ENGINE_ERROR_RANKS;
    assert_fails(engine_dispatch(world, NULL, NULL, RECORD, own, MOST, &batch), refusal, "could not read a batch");
    whole.count = MOST;
    assert_fails(engine_dispatch(world, &whole, records, RECORD, own, reads ? 1 : MOST, &batch), refusal,
                 "but capacity is 1");
    whole.global_count = MOST + 1;
    assert_fails(engine_dispatch(world, &whole, records, RECORD, own, MOST, &batch), refusal, "ENGINE_WORLD_ALONE");
    assert_fails(engine_dispatch(world, &whole, records, 0, own, MOST, &batch), ENGINE_ERROR_ARGUMENT, "record_bytes");
    engine_world_destroy(world);
}

#define ASSERT_REFUSED(change, status, part)                                   \
    do {                                                                       \
        engine_sampler_options options = good;                                 \
        options.change;                                                        \
        engine_sampler *refused;                                               \
        assert_fails(engine_sampler_create(&options, &refused), status, part); \
        ck_assert_ptr_null(refused);                                           \
    } while (0)

RANK_TEST(bad_options_and_positions_and_ranks_that_differ_are_refused)
{
    engine_sampler_options good = {sizeof good, ranks_world(),           10,
                                   2,           .flags = ENGINE_SHUFFLE, .tail = ENGINE_TAIL_DROP};
    const engine_status bad = ENGINE_ERROR_ARGUMENT;
    ASSERT_REFUSED(world = NULL, bad, "the world is NULL");
    ASSERT_REFUSED(sample_count = 0, bad, "sample_count is 0; it must");
    ASSERT_REFUSED(sample_count = (INT64_C(1) << 62) + 1, bad, "from 1 to 2^62");
    ASSERT_REFUSED(batch_size = 0, bad, "give one");
    ASSERT_REFUSED(global_batch_size = 4, bad, "give one");
    ASSERT_REFUSED(batch_size = INT64_MAX, bad, "more than 2^62");
    ASSERT_REFUSED(batch_size = 11, bad, "leaves no global batch");
    ASSERT_REFUSED(flags = 2, bad, "unknown flag");
    ASSERT_REFUSED(tail = 3, bad, "tail is 3");
    ASSERT_REFUSED(batch_size = ranks_rank() == 0 ? -1 : 2, ranks_rank() == 0 ? bad : ENGINE_ERROR_RANKS, "is -1");
    ASSERT_REFUSED(size = 0, bad, "size is 0");
    bool errs = ranks_rank() == 0;
    ASSERT_REFUSED(size = errs ? offsetof(engine_sampler_options, batch_size) : sizeof good,
                   errs ? bad : ENGINE_ERROR_RANKS, "set it to sizeof");
    engine_sampler *unmade;
    assert_fails(engine_sampler_create(&good, errs ? NULL : &unmade), errs ? bad : ENGINE_ERROR_RANKS,
                 "the place for the sampler is NULL");
    if (ranks_size() > 1) {
        ASSERT_REFUSED(seed = ranks_rank(), ENGINE_ERROR_RANKS, "with seed 1");
        ASSERT_REFUSED(sample_count += ranks_rank(), ENGINE_ERROR_RANKS, "11 samples");
        ASSERT_REFUSED(flags = ranks_rank() == 0, ENGINE_ERROR_RANKS, "in order");
    }
    engine_sampler *sampler = sampler_on(good.world, good);
    assert_fails(engine_sampler_seek(sampler, (engine_sampler_position){0, 11, 0}), bad, "an epoch has 10 samples");
    assert_fails(engine_sampler_seek(sampler, (engine_sampler_position){-1, 0, 0}), bad, "epoch is -1");
    assert_fails(engine_sampler_next(sampler, &(engine_batch){0}), bad, "engine_batch.size is 0");
    assert_ok(engine_sampler_seek(sampler, (engine_sampler_position){4, 9, 0}));
    ck_assert_int_eq(next_batch(sampler).epoch, 5);
    engine_sampler_destroy(sampler);
    engine_world_destroy(good.world);
}

/* ---- The order itself ---- */

static engine_sampler *shuffler(int64_t sample_count, int64_t batch_size, uint64_t seed)
{
    return sampler_alone((engine_sampler_options){
        .sample_count = sample_count, .global_batch_size = batch_size, .seed = seed, .flags = ENGINE_SHUFFLE});
}

/* From `shuffled` in bench/finetune/compare.py. Users' checkpoints rely on these. */
static const struct {
    int64_t sample_count;
    uint64_t seed;
    int64_t epoch, start[5];
} released[] = {
    {10, 0, 0, {1, 5, 0, 7, 2}},
    {10, 0, 1, {3, 6, 4, 5, 1}},
    {10, 1, 0, {0, 6, 5, 8, 3}},
    {257, 42, 7, {190, 85, 71, 159, 27}},
    {1000003, UINT64_MAX, 1000, {748859, 518531, 747662, 184976, 116129}},
    {INT64_C(1) << 62,
     1,
     2,
     {832362813402520953, 2261780777130288314, 1556442654137604530, 4385120442042062016, 2023128251084278908}},
};

START_TEST(the_order_is_the_released_one)
{
    engine_sampler *sampler = shuffler(released[_i].sample_count, 5, released[_i].seed);
    assert_ok(engine_sampler_seek(sampler, (engine_sampler_position){.epoch = released[_i].epoch}));
    ck_assert_mem_eq(next_batch(sampler).indices, released[_i].start, sizeof released[_i].start);
    engine_sampler_destroy(sampler);
}
END_TEST

START_TEST(every_size_is_shuffled_whole)
{
    static const int64_t counts[] = {1, 2, 3, 255, 256, 257, 1024, 1025, 65537};
    for (size_t i = 0; i < LENGTH_OF(counts); i++) {
        engine_sampler *sampler = shuffler(counts[i], counts[i], i);
        assert_each_once(next_batch(sampler).indices, counts[i]);
        engine_sampler_destroy(sampler);
    }
}
END_TEST

/* Over epochs, the first few indices take each of their values equally often: chi-squared is within five deviations. */
START_TEST(small_sets_are_shuffled_evenly)
{
    static const struct {
        int64_t count, length;
    } cases[] = {{2, 2}, {3, 3}, {4, 4}, {5, 5}, {17, 2}, {200, 1}};
    enum { DRAWS = 40 };
    int64_t count = cases[_i].count, length = cases[_i].length, outcomes = 1, tally[3125] = {0};
    for (int64_t i = 0; i < length; i++)
        outcomes *= count - i;
    engine_sampler *sampler = shuffler(count, length, 0);
    for (int64_t epoch = 0; epoch < DRAWS * outcomes; epoch++) {
        assert_ok(engine_sampler_seek(sampler, (engine_sampler_position){.epoch = epoch}));
        const int64_t *indices = next_batch(sampler).indices;
        int64_t outcome = 0;
        for (int64_t i = 0; i < length; i++)
            outcome = outcome * count + indices[i];
        tally[outcome]++;
    }
    double squares = 0, freedom = (double)outcomes - 1;
    for (size_t i = 0; i < LENGTH_OF(tally); i++)
        squares += (double)(tally[i] * tally[i]);
    ck_assert_double_eq_tol(squares / DRAWS - DRAWS * (double)outcomes, freedom, 5 * sqrt(2 * freedom));
    engine_sampler_destroy(sampler);
}
END_TEST

RANK_TEST(a_position_is_refused_by_a_sampler_of_another_order)
{
    engine_world *world;
    assert_ok(engine_world_create(&(engine_world_options){sizeof(engine_world_options), .flags = ENGINE_WORLD_ALONE},
                                  &world));
    const engine_sampler_options usual = {sizeof usual, world, 10, 2, .seed = 7, .flags = ENGINE_SHUFFLE};
    engine_sampler_options options[] = {usual, usual, usual, usual, usual};
    options[1].batch_size++;
    options[2].seed++;
    options[3].sample_count++;
    options[4].flags = 0;
    engine_sampler_position position;
    for (int i = 0; i < 5; i++) {
        engine_sampler *sampler;
        assert_ok(engine_sampler_create(&options[i], &sampler));
        if (i == 0)
            assert_ok(engine_sampler_tell(sampler, &position));
        if (i < 2)
            assert_ok(engine_sampler_seek(sampler, position));
        else
            assert_fails(engine_sampler_seek(sampler, position), ENGINE_ERROR_ARGUMENT, "another sample_count, seed");
        engine_sampler_destroy(sampler);
    }
    /* Released checkpoints hold this value. */
    ck_assert_uint_eq(position.order, 6879617362743199987U);
    engine_world_destroy(world);
}

Suite *test_suite(void)
{
    Suite *suite = suite_create("sampler");
    TCase *tests = suite_add_case(suite, "sampler");
    tcase_add_loop_test(tests, gathered_batches_count_up_or_hold_each_index_once, 0, 8);
    tcase_add_loop_test(tests, a_tail_is_left_uneven_dropped_or_padded_from_the_start, 0, 2 * LENGTH_OF(tails));
    tcase_add_test(tests, any_position_of_one_rank_resumes_on_other_ranks_and_batches);
    tcase_add_test(tests, a_stream_is_dispatched_to_its_end_and_a_failed_read_reaches_all);
    tcase_add_test(tests, bad_options_and_positions_and_ranks_that_differ_are_refused);
    if (ranks_size() == 1) {
        tcase_add_loop_test(tests, the_order_is_the_released_one, 0, LENGTH_OF(released));
        tcase_add_test(tests, every_size_is_shuffled_whole);
        tcase_add_loop_test(tests, small_sets_are_shuffled_evenly, 0, 6);
    }
    tcase_add_test(tests, a_position_is_refused_by_a_sampler_of_another_order);
    return suite;
}
