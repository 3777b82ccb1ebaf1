/* Keeps track of what is drawn on a chart, to find free places for labels. y grows downwards. */
#ifndef BENCH_SWEEP_CANVAS_H
#define BENCH_SWEEP_CANVAS_H

#include <stdbool.h>

enum { CANVAS_WIDTH = 880, CANVAS_HEIGHT = 520 };

typedef struct {
    double x, y;
} point;

typedef struct {
    double left, top, right, bottom;
} box;

typedef struct {
    box bounds; /* labels stay inside */
    bool is_taken[CANVAS_HEIGHT][CANVAS_WIDTH];
} canvas;

void canvas_take_box(canvas *drawn, box area);
void canvas_take_line(canvas *drawn, point from, point to);

typedef struct {
    box area;
    bool has_leader; /* it is too far from its anchor to do without a line */
    point leader_end;
} label_place;

enum { CANVAS_RING_COUNT = 9 };

/* Takes a free place `distance` from the anchor or, in the rings from 1 on, farther out. False if there is none. */
bool canvas_place_label(canvas *drawn, point anchor, double distance, int ring, point size, label_place *place);

#endif
