#include "bench/checkpoint/peak_memory.h"

#include "bench/checkpoint/trainer.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int64_t peak_memory_bytes(void)
{
    static const char path[] = "/proc/self/status", key[] = "VmHWM:";
    char line[256] = "";
    FILE *file = fopen(path, "re");
    require_system(file, path);
    while (strncmp(line, key, strlen(key)) != 0)
        require_system(fgets(line, sizeof line, file), path);
    fclose(file);
    return 1024 * strtoll(line + strlen(key), NULL, 10);
}

int64_t peak_memory_reset(void)
{
    static const char path[] = "/proc/self/clear_refs";
    /* Freed memory that malloc kept would hide a new buffer. */
    malloc_trim(0);
    FILE *file = fopen(path, "we");
    require_system(file && fputs("5", file) >= 0 && fclose(file) == 0, path);
    return peak_memory_bytes();
}

static extra_peaks measure(int64_t element_count, const char *config, const char *folder)
{
    model_shapes model;
    require_system(model_of_equal_tensors(element_count, 10, 10, &model), "the model");
    engine_t *engine = trainer_start(&model, config);
    extra_peaks extra;
    int64_t resident = peak_memory_reset();
    require_engine(engine_save(engine, folder, NULL, 0, 0));
    extra.save_bytes = peak_memory_bytes() - resident;
    resident = peak_memory_reset();
    require_engine(engine_load(engine, folder, NULL, NULL));
    extra.load_bytes = peak_memory_bytes() - resident;
    engine_destroy(engine);
    model_destroy(&model);
    return extra;
}

extra_peaks peak_memory_of_files(int64_t element_count, const char *config, const char *folder)
{
    /* The first calls also bring their code into memory. */
    measure(10000, config, folder);
    return measure(element_count, config, folder);
}
