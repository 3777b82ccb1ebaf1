#include "tests/faults/journal.h"

#include "tests/faults/interception.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_ENTRIES = 512 };

static journal_entry entries[MOST_ENTRIES];
static atomic_size_t entry_count;
static atomic_bool is_kept;

void journal_start(void)
{
    entry_count = 0;
    is_kept = true;
}

const journal_entry *journal_stop(size_t *count)
{
    is_kept = false;
    *count = entry_count;
    return entries;
}

void journal_add(journal_act act, const char *path, const char *old_path)
{
    if (!is_kept || watched_rank == UNWATCHED)
        return;
    size_t index = entry_count++;
    if (index >= MOST_ENTRIES)
        abort();
    entries[index].act = act;
    snprintf(entries[index].path, sizeof entries[index].path, "%s", path);
    snprintf(entries[index].old_path, sizeof entries[index].old_path, "%s", old_path);
}

void journal_add_descriptor(journal_act act, int descriptor)
{
    char link[32], path[sizeof entries->path] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (is_kept && readlink(link, path, sizeof path - 1) > 0)
        journal_add(act, path, "");
}
