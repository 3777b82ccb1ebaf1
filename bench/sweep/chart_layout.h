/* Where everything on the chart goes, in pixels. */
#ifndef BENCH_SWEEP_CHART_LAYOUT_H
#define BENCH_SWEEP_CHART_LAYOUT_H

#include "bench/sweep/canvas.h"
#include "bench/sweep/results.h"
#include "bench/sweep/scale.h"
#include "bench/sweep/units.h"

enum { LABEL_FONT_SIZE = 12, LABEL_LINE_HEIGHT = 14, BEST_RADIUS = 6, OTHER_RADIUS = 4, MOST_KEY_ENTRIES = 32 };

extern const box plot_area;

typedef struct {
    const result *row;
    point centre;
    double top, bottom; /* the quartiles */
    setting_text name;
    setting_text label; /* its name in one or more lines, its number in the key, or nothing where there is no room */
    bool is_in_key;
    label_place place;
} mark;

typedef struct {
    byte_unit unit;
    scale memory, throughput;
    setting_text unless_named; /* values that so many rows share that the names leave them out */
    size_t best_count, key_count, unlabelled_count, count;
    mark marks[]; /* the measured rows: the best, then the others, each from left to right */
} chart_layout;

/* For the caller to free(); NULL without memory. */
chart_layout *chart_layout_create(const results *found);

#endif
