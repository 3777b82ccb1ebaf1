#include "bench/sweep/results.h"

/* Two peaks never come out quite equal, and a few pages must not put a slower setting on the front. */
static const double same_memory = 1.01;

memory_bytes results_memory(const results *found, const result *row)
{
    return found->device == ENGINE_CUDA ? row->device : row->host;
}

static bool beats(const results *found, const result *one, const result *other)
{
    return !*one->refusal && one->step_seconds.median < other->step_seconds.median &&
           (double)results_memory(found, one).peak <= same_memory * (double)results_memory(found, other).peak;
}

void results_mark_best(results *found)
{
    for (result *row = found->rows; row < found->rows + found->count; row++) {
        row->is_best = !*row->refusal;
        for (size_t i = 0; row->is_best && i < found->count; i++)
            row->is_best = !beats(found, &found->rows[i], row);
    }
}

unsigned results_varied_axes(const results *found)
{
    unsigned bits = 0;
    for (size_t i = 1; i < found->count; i++)
        for (axis which = 0; which < AXIS_COUNT; which++)
            bits |= (unsigned)(found->rows[i].chosen.values[which] != found->rows[0].chosen.values[which]) << which;
    return bits;
}

size_t results_measured_count(const results *found)
{
    size_t count = 0;
    for (size_t i = 0; i < found->count; i++)
        count += !*found->rows[i].refusal;
    return count;
}
