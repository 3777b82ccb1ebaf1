/* Whole files as text. */
#ifndef TESTS_MANUAL_TEXT_FILE_H
#define TESTS_MANUAL_TEXT_FILE_H

/* For the caller to free(). A file that cannot be read fails the test. */
char *text_file_read(const char *path);

#endif
