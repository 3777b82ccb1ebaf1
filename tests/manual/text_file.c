#include "tests/manual/text_file.h"

#include "tests/support/suite.h"

#include <stdio.h>

char *text_file_read(const char *path)
{
    FILE *file = fopen(path, "r");
    ck_assert_msg(file, "cannot open %s", path);
    char *text = NULL;
    size_t capacity = 0;
    ck_assert_msg(getdelim(&text, &capacity, '\0', file) > 0, "cannot read %s", path);
    fclose(file);
    return text;
}
