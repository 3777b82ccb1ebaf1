#include "bench/sweep/scale.h"

#include <math.h>

enum { MOST_STEPS_WANTED = 8 };

/* The first of 1, 2 and 5 times a power of ten that is at least this. */
static double round_step(double least)
{
    double power = pow(10, floor(log10(least))), digit = least / power;
    return power * (digit <= 1 ? 1 : digit <= 2 ? 2 : digit <= 5 ? 5 : 10);
}

scale scale_around(double least, double most, double first_pixel, double last_pixel)
{
    /* Values that hardly differ must not be spread over the whole chart. */
    double room = most > 0 ? fmax(0.08 * (most - least), 0.03 * most) : 1;
    double low = fmax(0, least - room), high = most + room, step = round_step((high - low) / MOST_STEPS_WANTED);
    return (scale){
        .first = floor(low / step) * step,
        .step = step,
        .step_count = (int)(ceil(high / step) - floor(low / step)),
        .decimals = (int)fmax(0, ceil(-log10(step) - 1e-9)),
        .first_pixel = first_pixel,
        .last_pixel = last_pixel,
    };
}

double scale_tick(const scale *ruler, int index)
{
    return ruler->first + index * ruler->step;
}

double scale_pixel(const scale *ruler, double value)
{
    double share = (value - ruler->first) / (ruler->step * ruler->step_count);
    return ruler->first_pixel + share * (ruler->last_pixel - ruler->first_pixel);
}
