/* The watched threads' calls that decide what a power cut would leave, in their order. */
#ifndef TESTS_FAULTS_JOURNAL_H
#define TESTS_FAULTS_JOURNAL_H

#include <stddef.h>

typedef enum { JOURNAL_CREATE, JOURNAL_WRITE, JOURNAL_SYNC, JOURNAL_RENAME, JOURNAL_REMOVE } journal_act;

typedef struct {
    journal_act act;
    char path[256], old_path[256]; /* the second only for a rename */
} journal_entry;

/* Neither may be called while the library is at work. */
void journal_start(void);
const journal_entry *journal_stop(size_t *count);

void journal_add(journal_act act, const char *path, const char *old_path);
void journal_add_descriptor(journal_act act, int descriptor);

#endif
