/* What libFuzzer calls. Changed text is seldom still JSON, so half of the changes to JSON are made to its tree. */
#include "internal/sizes.h"
#include "tests/fuzz/target.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static size_t pick(unsigned *seed, size_t count)
{
    return count ? (size_t)rand_r(seed) % count : 0;
}

/* A value, and where its parent holds it. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} tree_place;

static tree_place pick_place(json_t *parent, unsigned *seed)
{
    tree_place place = {parent, .index = pick(seed, json_array_size(parent) + json_object_size(parent))};
    void *member = json_object_iter(parent);
    for (size_t i = 0; member && i < place.index; i++)
        member = json_object_iter_next(parent, member);
    place.key = json_object_iter_key(member);
    place.value = member ? json_object_iter_value(member) : json_array_get(parent, place.index);
    return place;
}

static tree_place pick_descendant(json_t *root, unsigned *seed)
{
    tree_place place = pick_place(root, seed);
    while (json_array_size(place.value) + json_object_size(place.value) > 0 && pick(seed, 5) > 0)
        place = pick_place(place.value, seed);
    return place;
}

static json_t *value_to_replace(const json_t *old, json_t *root, unsigned *seed)
{
    static const char *const edges[] = {"0",
                                        "1",
                                        "-1",
                                        "2147483648",
                                        "4294967296",
                                        "72057594037927936",
                                        "9223372036854775807",
                                        "0.5",
                                        "1e-320",
                                        "1e308",
                                        "null",
                                        "true",
                                        "false",
                                        "[]",
                                        "{}",
                                        "\"\"",
                                        "\"nan\"",
                                        "\"inf\"",
                                        "\"..\"",
                                        "\"a\\n\\u001b\"",
                                        "\"__metadata__\"",
                                        "[0, 72057594037927936]",
                                        "[1, 1, 1, 1, 1, 1, 1, 1, 1]"};
    size_t way = pick(seed, 3);
    if (way == 0 && json_is_integer(old))
        return json_integer((json_int_t)((uint64_t)json_integer_value(old) + pick(seed, 9) - 4));
    if (way == 1)
        return json_deep_copy(pick_descendant(root, seed).value);
    return json_loads(edges[pick(seed, LENGTH_OF(edges))], JSON_DECODE_ANY, NULL);
}

static void change_tree(json_t *root, unsigned *seed)
{
    tree_place place = pick_descendant(root, seed);
    size_t way = pick(seed, 6);
    if (way == 0 && place.key)
        json_object_del(place.parent, place.key);
    else if (way == 0)
        json_array_remove(place.parent, place.index);
    else if (way == 1 && !place.key)
        json_array_append_new(place.parent, json_deep_copy(place.value));
    else if (place.key)
        json_object_set_new(place.parent, place.key, value_to_replace(place.value, root, seed));
    else
        json_array_set_new(place.parent, place.index, value_to_replace(place.value, root, seed));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    json_t *root = pick(&seed, 2) ? json_loadb((const char *)data, size, 0, NULL) : NULL;
    if (!root)
        return LLVMFuzzerMutate(data, size, most);
    change_tree(root, &seed);
    size_t length = json_dumpb(root, (char *)data, most, 0);
    json_decref(root);
    return length <= most ? length : size;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    target_run(data, size);
    return 0;
}
