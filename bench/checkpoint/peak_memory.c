#include "bench/checkpoint/peak_memory.h"

#include "bench/checkpoint/trainer.h"
#include "bench/resident.h"

int64_t peak_memory_bytes(void)
{
    int64_t bytes;
    require_system(resident_peak(&bytes), "reading the peak resident set");
    return bytes;
}

int64_t peak_memory_reset(void)
{
    require_system(resident_reset_peak(), "resetting the peak resident set");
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
