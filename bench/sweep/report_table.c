#include "bench/sweep/caption.h"
#include "bench/sweep/report.h"
#include "bench/sweep/units.h"

#include <string.h>

typedef struct {
    int axis_widths[AXIS_COUNT]; /* 0 where the rows do not differ */
    byte_unit unit;
    bool on_gpu;
} columns;

static columns columns_for(const results *found)
{
    columns layout = {.on_gpu = found->device == ENGINE_CUDA};
    unsigned varied = results_varied_axes(found);
    int64_t largest = 0;
    for (const result *row = found->rows; row < found->rows + found->count; row++) {
        largest = row->host.plan + row->device.plan > largest ? row->host.plan + row->device.plan : largest;
        for (axis which = 0; which < AXIS_COUNT; which++) {
            int name = (int)strlen(axes[which].name), word = (int)strlen(setting_word(&row->chosen, which).text);
            int width = name > word ? name : word;
            if (varied & 1U << which && width > layout.axis_widths[which])
                layout.axis_widths[which] = width;
        }
    }
    layout.unit = byte_unit_for(largest);
    return layout;
}

/* The axes' names, without a setting. */
static void print_setting(const columns *layout, const setting *chosen, bool is_best)
{
    printf("%c ", is_best ? '*' : ' ');
    for (axis which = 0; which < AXIS_COUNT; which++)
        if (layout->axis_widths[which])
            printf("%-*s  ", layout->axis_widths[which], chosen ? setting_word(chosen, which).text : axes[which].name);
}

static void print_heading(const columns *layout)
{
    print_setting(layout, NULL, false);
    if (layout->on_gpu)
        printf(" GPU %s     plan  ", layout->unit.name);
    printf("%s %s     plan  steps/s   step ms (quartiles)        update ms (quartiles)\n",
           layout->on_gpu ? "host" : "peak", layout->unit.name);
}

static void print_bytes(const columns *layout, int64_t bytes, bool is_known)
{
    if (is_known)
        printf("%8.1f ", (double)bytes / layout->unit.bytes);
    else
        printf("%8s ", "-");
}

static void print_memory(const columns *layout, memory_bytes memory, bool is_measured)
{
    print_bytes(layout, memory.peak, is_measured);
    print_bytes(layout, memory.plan, memory.plan > 0);
    putchar(' ');
}

static void print_time(spread seconds, int quartiles_width)
{
    char quartiles[64];
    snprintf(quartiles, sizeof quartiles, "(%.1f to %.1f)", 1e3 * seconds.lower_quartile, 1e3 * seconds.upper_quartile);
    printf(" %9.1f %-*s", 1e3 * seconds.median, quartiles_width, quartiles);
}

static void print_row(const columns *layout, const result *row)
{
    print_setting(layout, &row->chosen, row->is_best);
    if (layout->on_gpu)
        print_memory(layout, row->device, !*row->refusal);
    print_memory(layout, row->host, !*row->refusal);
    if (*row->refusal) {
        printf("refused: %s\n", row->refusal);
        return;
    }
    printf("%7.*f",
           row->step_seconds.median < 1e-3 ? 0
           : row->step_seconds.median < 1  ? 2
                                           : 3,
           1 / row->step_seconds.median);
    print_time(row->step_seconds, 18);
    print_time(row->update_seconds, 0);
    putchar('\n');
}

void report_table(const test_bench *bench, const results *found)
{
    caption words = caption_of(bench, found);
    columns layout = columns_for(found);
    printf("%s\n%s\n", words.work, words.machine);
    if (*words.shared)
        printf("In every row: %s\n", words.shared);
    putchar('\n');
    print_heading(&layout);
    for (size_t i = 0; i < found->count; i++)
        print_row(&layout, &found->rows[i]);
    printf("\nMemory is the fullest rank's. Times are the slowest rank's, as medians of %lld.\n",
           (long long)bench->options->steps);
    if (results_measured_count(found) > 0)
        printf("* a best trade-off: no faster setting needs as little %smemory.\n", layout.on_gpu ? "GPU " : "");
}
