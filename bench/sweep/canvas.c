#include "bench/sweep/canvas.h"

#include <math.h>
#include <stddef.h>

enum { GAP = 1, RING_DISTANCE = 11 };

/* Up and to the left of a best point there is no other. */
static const point directions[] = {{-1, 0},      {1, 0},      {-0.7, -0.7}, {0, -1},     {0.7, -0.7}, {0.7, 0.7},
                                   {-0.7, 0.7},  {0, 1},      {-0.9, -0.4}, {0.9, -0.4}, {0.9, 0.4},  {-0.9, 0.4},
                                   {-0.4, -0.9}, {0.4, -0.9}, {0.4, 0.9},   {-0.4, 0.9}};

void canvas_take_box(canvas *drawn, box area)
{
    for (int y = (int)fmax(0, area.top - GAP); y <= (int)fmin(CANVAS_HEIGHT - 1, area.bottom + GAP); y++)
        for (int x = (int)fmax(0, area.left - GAP); x <= (int)fmin(CANVAS_WIDTH - 1, area.right + GAP); x++)
            drawn->is_taken[y][x] = true;
}

static int pixels_between(point from, point to)
{
    return (int)hypot(to.x - from.x, to.y - from.y) + 1;
}

static box pixel_on_line(point from, point to, int index)
{
    double share = (double)index / pixels_between(from, to);
    point at = {from.x + share * (to.x - from.x), from.y + share * (to.y - from.y)};
    return (box){at.x, at.y, at.x, at.y};
}

void canvas_take_line(canvas *drawn, point from, point to)
{
    for (int i = 0; i <= pixels_between(from, to); i++)
        canvas_take_box(drawn, pixel_on_line(from, to, i));
}

static bool box_is_free(const canvas *drawn, box area)
{
    const box *bounds = &drawn->bounds;
    if (area.left < bounds->left || area.right > bounds->right || area.top < bounds->top ||
        area.bottom > bounds->bottom)
        return false;
    for (int y = (int)area.top; y <= (int)area.bottom; y++)
        for (int x = (int)area.left; x <= (int)area.right; x++)
            if (drawn->is_taken[y][x])
                return false;
    return true;
}

static bool line_is_free(const canvas *drawn, point from, point to)
{
    for (int i = 0; i <= pixels_between(from, to); i++)
        if (!box_is_free(drawn, pixel_on_line(from, to, i)))
            return false;
    return true;
}

static point moved(point from, point direction, double distance)
{
    return (point){from.x + distance * direction.x, from.y + distance * direction.y};
}

/* The box that touches `corner` and lies beyond it. */
static box box_beyond(point corner, point direction, point size)
{
    double left = corner.x - size.x * (direction.x < 0 ? 1 : direction.x > 0 ? 0 : 0.5);
    double top = corner.y - size.y * (direction.y < 0 ? 1 : direction.y > 0 ? 0 : 0.5);
    return (box){left, top, left + size.x, top + size.y};
}

bool canvas_place_label(canvas *drawn, point anchor, double distance, int ring, point size, label_place *place)
{
    for (size_t i = 0; i < sizeof directions / sizeof directions[0]; i++) {
        point start = moved(anchor, directions[i], distance), end = moved(start, directions[i], ring * RING_DISTANCE);
        /* A leader may have to cross a close neighbour to get away at all. */
        point clear_from = ring > 0 ? moved(start, directions[i], RING_DISTANCE) : end;
        *place = (label_place){box_beyond(end, directions[i], size), ring > 0, end};
        if (box_is_free(drawn, place->area) && line_is_free(drawn, clear_from, end)) {
            canvas_take_box(drawn, place->area);
            canvas_take_line(drawn, start, end);
            return true;
        }
    }
    return false;
}
