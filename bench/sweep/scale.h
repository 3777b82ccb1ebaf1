/* A chart's axis: round ticks, and the way from values to pixels. */
#ifndef BENCH_SWEEP_SCALE_H
#define BENCH_SWEEP_SCALE_H

typedef struct {
    double first, step; /* the ticks, which are also its ends */
    int step_count, decimals;
    double first_pixel, last_pixel;
} scale;

/* Holds the values from `least` to `most`, which are not negative, with room around them. */
scale scale_around(double least, double most, double first_pixel, double last_pixel);

double scale_tick(const scale *ruler, int index);
double scale_pixel(const scale *ruler, double value);

#endif
